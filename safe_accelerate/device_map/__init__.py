"""Makes a model that is split over devices compute what it would on one device.

`install.py` attaches to a model. A call starts in `forward.py`, and `layout.py` says where the tensors are. If there is
work to do, `module_call.py` moves the inputs, runs a module that spans devices under `retry_mode.py`, and returns
through `write_back.py`. Under `torch.compile`, `tracing.py` repairs inside a graph and `graph_breaks.py` between
graphs.

A "twin" is a tensor's copy on another device, and a "placeholder" is the meta tensor that stands for an offloaded
weight. A module is "on trial" during its first calls, which run under the retry mode to find tensors on other devices.
"""
