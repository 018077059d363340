"""Makes a static program of a dygraph step, and keeps it true to the script's own objects."""
