"""Quantize language models, measure what it cost, and run them."""
