"""Puts every process under `run`, the link probe's too, on the simulator's kernels."""

import simulated_gpu  # noqa: F401
