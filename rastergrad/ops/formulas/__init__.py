"""The vocabulary of formulas, which serves PyTorch code as it does kernels."""
