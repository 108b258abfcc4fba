"""Turns snapshots into a report. All functions here are pure: they use no torch, no clock and no I/O."""
