"""The ways to keep replicas together, one a file."""
