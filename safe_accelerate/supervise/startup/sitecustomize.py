"""Imports safe_accelerate as Python starts. `supervise` puts this folder first on the job's PYTHONPATH.

That reaches ranks behind any launcher. It then runs the `sitecustomize` that it hides, if there is one.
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
    # The job may also run programs of another Python, which does not have the package.
    if importlib.util.find_spec("safe_accelerate"):
        importlib.import_module("safe_accelerate")
