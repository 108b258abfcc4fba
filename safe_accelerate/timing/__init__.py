"""Measures where a step's time goes, for `status`, and warns of a rank that is steadily slow."""
