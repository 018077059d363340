"""What `paddle-collective doctor` checks, one topic a file."""
