"""Makes a resumed job continue as if it had never stopped, and warns about what it cannot restore.

accelerate and Trainer save the RNG states, but not each loader's position or shuffle. `recorder.py` records those in
each epoch, `saving.py` adds the record to the rank's RNG file, and `replay.py` restores the interrupted epoch from the
record. `guards.py` has the event handlers for loads, epochs and the first steps.
"""
