"""The data check. `datasets.py` compares what the ranks hold, and `indices.py` what they really take."""
