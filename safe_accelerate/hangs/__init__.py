"""Finds a hang, and says which rank and line cause it.

On each watchdog tick, `detector.py` has `sampler.py` sample this rank. If the rank is stalled, `leader.py` collects a
snapshot from every rank, `diagnosis/` applies its rules to the snapshots, and any finding goes to `shutdown/policy.py`.
Once the script has ended, `stuck_exit.py` watches for a process that does not.

A "channel" is a sequence of operations that all its members must make in the same order, usually one backend of one
process group. An operation's "number" is its position in that sequence.
"""
