"""The storage tiers: memory, disk, Redis and the service."""
