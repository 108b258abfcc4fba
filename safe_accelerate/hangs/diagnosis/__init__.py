"""Turns snapshots into a report. Pure functions: no torch, no clock, no I/O."""
