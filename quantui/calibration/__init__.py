"""Text, files and Hub datasets, turned into windows of tokens."""
