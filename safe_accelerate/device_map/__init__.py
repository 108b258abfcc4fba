"""Makes a model that is split over devices compute what one device would.

`install.py` takes a model over. A call starts in `forward.py`, and `layout.py` says where the tensors are. If there is
work to do, `module_call.py` moves the inputs, runs a module that spans devices under `retry_mode.py`, and returns
through `write_back.py`. Under `torch.compile`, `tracing.py` repairs inside a graph and `graph_breaks.py` between two.
"""
