"""An offline `LLM` with the connector, for `kvblend bench` and `kvblend warm`."""
