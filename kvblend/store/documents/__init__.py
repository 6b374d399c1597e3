"""Documents: which chunks belong together, and their names, pins and deletion."""
