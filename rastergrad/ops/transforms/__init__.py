"""Transforms: points through 4×4 matrices."""
