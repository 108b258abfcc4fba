"""The thread that watches this rank, what stands in for it if it fails, and the waits that depend on it."""
