"""Everything the import changes is listed in `table.py`; the rest of this package applies and undoes it."""
