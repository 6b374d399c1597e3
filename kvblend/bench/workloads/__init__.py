"""The workloads of `kvblend bench --suite`. They need a tokenizer, but no engine."""
