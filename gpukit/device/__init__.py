"""What gpukit asks of a device, and the arrays, kernels and graphs that are built on that."""
