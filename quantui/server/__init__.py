"""The OpenAI-compatible API. It imports no torch: the engine's workers run the models."""
