"""Reads weights and other values without changing them, and without waiting for a GPU."""
