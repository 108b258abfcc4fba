"""Makes a model that is split over devices compute what one device would.

`forward.py` is where a call starts. It asks `layout.py` where the tensors are, moves inputs with `nested.py`, and runs
a module that spans devices under the torch function mode in `watch.py`.
"""
