"""What runs a forward pass: the native kernels, Triton, or torch."""
