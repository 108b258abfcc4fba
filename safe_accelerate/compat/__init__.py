"""Every private name of torch and the Hugging Face libraries that we rely on, those matched on stacks included.

When a release renames one, `tests/test_compat.py` fails with that name, and the change to make is in this folder.
"""
