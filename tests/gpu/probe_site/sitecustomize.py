"""Lets a test see and disturb the link probe's processes.

PROBE_LOG    a file to which each adds its id.
PROBE_START  what the last rank's does first: "crash", or sleep this many seconds.
PROBE_COLD   a folder. Each rank's first probe hangs, as on a cold start, and leaves a mark there.
"""

import os
import sys
import time
from pathlib import Path

if sys.argv[0].endswith("transport/child.py"):
    with open(os.environ["PROBE_LOG"], "a") as log:
        print(os.getpid(), file=log)
    if (start := os.environ.get("PROBE_START")) and int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"]):
        os.abort() if start == "crash" else time.sleep(float(start))
    if "PROBE_COLD" in os.environ and not (mark := Path(os.environ["PROBE_COLD"], os.environ["RANK"])).exists():
        mark.touch()
        os.environ["SIMULATED_LINK_FAULT"] = "hang"
