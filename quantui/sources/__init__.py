"""Finding a model in a folder or on the Hub, and reading its files a tensor at a time."""
