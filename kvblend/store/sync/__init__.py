"""Keeping a process consistent with the shared tiers."""
