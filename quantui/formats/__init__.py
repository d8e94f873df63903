"""The formats that weights are read from and written in."""
