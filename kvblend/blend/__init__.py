"""The worker's side: encoding chunks, writing their KV, and recomputing selected tokens."""
