"""The command line's clients of an engine: a running server, or an offline `LLM`."""
