"""Every feature through every interface, on inputs that the kernels were not tuned to."""
