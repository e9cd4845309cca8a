"""Fitting a texture to photos of a mesh."""
