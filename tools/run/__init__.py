"""`paddle-collective run`. A rank imports this before its script, so it must import nothing."""
