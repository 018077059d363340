"""What acts on a running job, given its plan."""
