"""What all features share: this rank's state, its job, the events, and the means to warn, raise or stop.

`policy.py` decides which, `stop.py` carries a stop out, and `failsafe.py` stands in for a watchdog that has failed.
"""
