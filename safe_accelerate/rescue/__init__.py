"""On request, a dying job saves a checkpoint first, through the script's own code.

`progress.py` follows where in its step a rank is. After SIGTERM all ranks save at one safe point, in `preemption.py`.
After any other failure, or if they cannot get to one, a single rank saves for them all, in `alone.py`.
"""
