"""Attention adapters, one per library, found through the `kvblend.attention` entry points."""
