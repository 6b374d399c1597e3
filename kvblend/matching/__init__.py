"""Which stored chunks occur in a prompt. Nothing here imports torch."""
