"""`kvblend warm`: store a corpus before any request quotes it."""
