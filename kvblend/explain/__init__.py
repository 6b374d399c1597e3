"""`kvblend explain`: request an explanation of one prompt from a server, and render it."""
