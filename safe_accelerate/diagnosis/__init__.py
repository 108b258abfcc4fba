"""Snapshots in, report out. Pure functions: no torch, no clock, no I/O."""
