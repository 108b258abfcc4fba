"""Makes a model that is split over devices compute what one device would.

`forward.py` is where a call starts, and asks `layout.py` where the tensors are. If there is work to do, `visit.py`
moves inputs with `nested.py`, runs a module that spans devices under the torch function mode in `watch.py`, and
returns through `handover.py`. Under `torch.compile`, `compiled.py` does the watch's work inside a graph, and
`graph_breaks.py` between graphs.
"""
