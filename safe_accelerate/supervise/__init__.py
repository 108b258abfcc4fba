"""`safe-accelerate supervise`: runs a launch command, and starts it again after a failure that a retry may mend.

`command.py` is the loop over attempts, and `attempt.py` runs one. `startup/sitecustomize.py` imports the package into
each Python process of the job, whose ranks then tell the supervisor how far they are (`rank.py`) and how the job has
failed. The nodes of a job do not talk to each other here: each hears the job's one report from its own ranks.
"""
