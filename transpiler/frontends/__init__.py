"""Ways in other than `transpile()`."""
