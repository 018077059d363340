"""Stands in for Paddle's process groups and `DataParallel`, in dygraph scripts on the CPU."""
