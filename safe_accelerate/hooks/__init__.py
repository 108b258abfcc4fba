"""The guards that all features share, on accelerate, torch.distributed and data loaders. They emit the events.

A guard is a function that `patching/table.py` names as the wrapper of an upstream function. It runs on the caller's
thread, and takes a `Call`, which it calls to run the original. `stand_in` in `patching/call.py` handles its errors.
"""
