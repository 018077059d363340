"""What a rewriter decides, as plain data that is equal on every rank."""
