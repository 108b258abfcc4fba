"""The data check. `datasets.py` compares the data that the ranks hold, and `indices.py` the samples that they take."""
