"""Makes a resumed job go on as one that never stopped, and says what it cannot repair.

Upstream saves the RNG states, but not how far each loader has come or how its epoch was shuffled. `recorder.py` follows
each epoch, `saving.py` adds that record to the rank's RNG file, and `replay.py` begins the epoch again from it.
`guards.py` ties these to the events.
"""
