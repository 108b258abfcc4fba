"""`python -m safe_accelerate.run script.py args` guards a script that cannot be edited."""

import argparse
import builtins
import multiprocessing
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader, SourcelessFileLoader

from . import install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m safe_accelerate.run", description=__doc__, allow_abbrev=False)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the script is a module name")
    # torch.distributed.launch puts this first, and means it for the script.
    parser.add_argument("--local-rank", "--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="script [args ...]")
    options = parser.parse_args()
    if not options.command:
        parser.error("name the script to run")
    script, *arguments = options.command
    sys.argv = [script, *sys.argv[1 : -len(options.command)][: 1 if options.local_rank else 0], *arguments]
    install()  # The import could not yet tell which script this is, and so whose saves to recover.
    # A spawned child unpickles this as it starts, and so imports us too.
    multiprocessing.current_process()._config["safe_accelerate"] = install  # type: ignore[attr-defined]
    if options.is_module:
        _as_main(lambda: runpy._run_module_as_main(script))  # type: ignore[attr-defined]
        return
    if not os.path.exists(script):
        parser.error(f"there is no such script: {script!r}")
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))  # as `python script.py` would have it
    path = os.path.abspath(script)
    if pkgutil.get_importer(path):  # a folder or a zip file
        sys.path.insert(0, path)
        _as_main(lambda: runpy._run_module_as_main("__main__", alter_argv=False))  # type: ignore[attr-defined]
    else:
        _as_main(lambda: _run_file(path))


def _as_main(run: Callable[[], object]) -> None:
    """Runs the script and, unlike runpy, leaves it as `__main__`, where a late save looks for its classes."""
    sys.modules["safe_accelerate.run"] = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    vars(sys.modules["__main__"]).update(__builtins__=builtins, __annotations__={})
    run()


def _run_file(path: str) -> None:
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    code = loader.get_code("__main__") if path.endswith(".pyc") else loader.source_to_code(loader.get_data(path), path)
    variables = vars(sys.modules["__main__"])
    variables.update(__file__=path, __cached__=None, __loader__=loader)
    exec(code or "", variables)


if __name__ == "__main__":
    main()
