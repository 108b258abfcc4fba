"""Finds a broken GPU link before the job starts, and looks for a workaround. Begin reading at `startup.py`."""
