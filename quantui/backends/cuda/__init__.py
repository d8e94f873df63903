"""The `cuda` backend, and the Triton kernels that it shares with quantizing."""
