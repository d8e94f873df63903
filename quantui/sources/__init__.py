"""Finding, reading and writing checkpoints, a tensor at a time."""
