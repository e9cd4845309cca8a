"""Shading: what each pixel's surface makes of a light."""
