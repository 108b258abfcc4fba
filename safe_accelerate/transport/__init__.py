"""Finds a broken GPU link before the job starts, and a way round it. `startup.py` is the place to begin reading."""
