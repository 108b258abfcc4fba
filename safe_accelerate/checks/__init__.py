"""Checks that ranks agree. Each file collects one kind of value, compares it and words the report."""
