"""Realistic RAG and agent traffic, replayed on vLLM with and without kvblend."""
