"""One file for each patched behaviour. A guard takes a `Call`, and runs it at most once."""
