"""Gives a job that fails without a hang one report and one alert.

A rank that dies of an error reports that itself, in `errors.py`. One that is killed or crashes cannot, so `monitor.py`
leaves a small process beside it, which then runs `post_mortem.py`. Both go through `exits.py`.
"""
