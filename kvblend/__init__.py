"""Reuse each document's KV cache anywhere in a prompt."""
