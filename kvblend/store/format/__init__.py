"""The stored format of a chunk."""
