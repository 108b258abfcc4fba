"""Imports safe_accelerate as Python starts. `supervise` puts this folder first on the job's PYTHONPATH.

Ranks inherit that variable under any local launcher. If this file shadows another `sitecustomize`, that one runs first.
"""

import importlib.machinery
import importlib.util
import os
import sys


def _run_hidden_one() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, sys.path)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


try:
    _run_hidden_one()
finally:
    # The job may also run another Python interpreter, in which the package is not installed.
    if importlib.util.find_spec("safe_accelerate"):
        importlib.import_module("safe_accelerate")
