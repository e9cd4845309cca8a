"""Triangles: rasterization, interpolation, and both fused with a texture lookup."""
