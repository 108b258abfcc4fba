"""Checks that run in a worker. The first word of a name says what `test_checks.py` demands of it.

repairs: fails on upstream alone, and passes with us.
keeps: passes on both, and we say nothing.
says: asserts on our own messages or errors.

A check whose name ends in `_on_virtual` needs the stand-in, and one that ends in `_on_two` needs two accelerators.
"""
