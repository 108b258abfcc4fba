"""Keeps the last complete checkpoint through any save, and recovers from a save that was killed.

A save is upstream's own, at the real path. We act before it, after it, and when the script starts again.
docs/internals/checkpoints.md says how the files here fit together.
"""
