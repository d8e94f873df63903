"""A finished result's record and model card, and how its files are shared."""
