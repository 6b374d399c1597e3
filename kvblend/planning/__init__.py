"""Whether to blend, and how many tokens to recompute. Nothing here imports torch."""
