"""Chunk storage: the memory tiers of each worker, and the tiers that engines share."""
