"""Work that outlasts a request: the job queue, its results, and the processes that hold models."""
