"""The guards that are on, for what a guard has left on an object and `uninstall` cannot reach."""

in_force: set[str] = set()
