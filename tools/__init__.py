"""The command `paddle-collective`."""
