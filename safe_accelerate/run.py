"""`python -m safe_accelerate.run script.py args` guards a script that cannot be edited."""

import argparse
import multiprocessing
import os
import runpy
import sys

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
    # A spawned child unpickles this as it starts, and so imports us too.
    multiprocessing.current_process()._config["safe_accelerate"] = install  # type: ignore[attr-defined]
    if options.is_module:
        runpy.run_module(script, run_name="__main__", alter_sys=True)
        return
    if not os.path.exists(script):
        parser.error(f"there is no such script: {script!r}")
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(script))  # as `python script.py` would have it
    runpy.run_path(os.path.abspath(script), run_name="__main__")


if __name__ == "__main__":
    main()
