"""Scores a quantized model against its source."""
