"""What all features share: this rank's state, its job, the events, and the means to warn, raise or stop.

`policy.py` alone decides which of those happens. `state.py` and `events.py` are the other two files to read first.
"""
