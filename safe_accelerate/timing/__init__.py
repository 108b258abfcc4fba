"""Where a step's time goes, for `status`, and the warning about a rank that is steadily slow."""
