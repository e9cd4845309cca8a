"""The building blocks of kernels. They import Triton, so only kernel modules load them."""
