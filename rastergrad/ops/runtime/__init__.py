"""How an op runs: from its call to the launch of its kernels."""
