"""`kvblend bench --trace`: replay a request log with stock vLLM and with kvblend."""
