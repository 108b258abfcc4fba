"""Checks that the ranks agree, each in a file or folder. A new check needs a `Subscription` in `patching/table.py`."""
