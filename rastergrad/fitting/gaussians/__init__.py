"""Training Gaussian splats on a capture."""
