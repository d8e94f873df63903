"""The OpenAI-compatible API. Only `scheduler` and `choice` import torch, and they run in a worker process."""
