"""Finds a broken GPU link before the job starts, and a workaround. `startup.py` is the place to begin reading."""
