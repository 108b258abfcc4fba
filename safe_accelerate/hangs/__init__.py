"""Finds a hang, and says which rank and line cause it.

On each tick `detector.py` has `sampler.py` look at this rank. If it is stalled, `leader.py` collects all ranks'
snapshots, `diagnosis/` judges them, and the finding goes to `shutdown/policy.py`.
"""
