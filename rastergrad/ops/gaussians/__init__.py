"""Gaussian splats: projected to ellipses, coloured by spherical harmonics, and blended."""
