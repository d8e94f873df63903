"""Scheduling, sampling, templates and the pool of loaded models."""
