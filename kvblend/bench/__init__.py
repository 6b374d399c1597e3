"""`kvblend bench`: compare each blending method with stock vLLM, in one engine."""
