"""The job: one block at a time, from a source to a finished result."""
