"""What this rank is doing, the store that it shares that on, and the thread that watches."""
