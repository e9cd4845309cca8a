"""Gaussian splats on disk."""
