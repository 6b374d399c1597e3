"""`kvblend bench --suite`: every workload in one run, which a directory makes resumable."""
