"""The NaN check: once a NaN or an infinity has reached the trained weights, it says where that began.

`history.py` keeps a few numbers of each step, read late. If they look wrong, `check.py` scans all weights. Once those
are found nonfinite, `inquiry.py` collects what each rank had, and `explain.py` words it.
"""
