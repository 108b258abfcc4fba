"""`safe-accelerate supervise`: runs a launch command, and restarts it after a failure that a retry may fix.

`command.py` loops over attempts, and `attempt.py` runs one attempt. `startup/sitecustomize.py` imports the package into
each Python process of the job, so the ranks send the supervisor their progress (`rank.py`) and any failure report.
Supervisors on different nodes do not communicate: each receives the job's report from its own ranks.
"""
