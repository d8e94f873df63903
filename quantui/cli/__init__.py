"""What the commands accept and print."""
