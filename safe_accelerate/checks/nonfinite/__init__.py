"""The NaN check: once a NaN or an infinity has reached the trained weights, it reports where that began.

`history.py` keeps a few numbers from each step, read asynchronously. If one is non-finite, `check.py` scans all
weights. If those are non-finite, `inquiry.py` collects what each rank saw, and `explain.py` builds the report.
"""
