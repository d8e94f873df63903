"""Quantization methods: tensors in, tensors out, no I/O."""
