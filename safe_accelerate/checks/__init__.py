"""Checks that ranks agree, one in each file. A new one also needs a `Subscription` in `patching/table.py`."""
