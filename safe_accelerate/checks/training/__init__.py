"""Checks for loops that run but cannot learn as written. Each file holds one check.

A check's handlers and patches are in force only while its condition in `patching/table.py` holds. It switches that
condition off once it has decided, so that a steady step costs nothing.
"""
