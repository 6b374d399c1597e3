"""`kvblend serve`: a store for many engines, which needs no model and never imports PyTorch."""
