"""Lets a test see and disturb the link probe's processes, and spares each its import of torch.

PROBE_SERVER the socket of server.py, which runs the probe in this process's place, and ends it with this one.
PROBE_LOG    a file to which each adds its id.
PROBE_START  what the last rank's does first: "crash", or sleep this many seconds.
PROBE_COLD   a folder. Each rank's first probe hangs, as on a cold start, and leaves a mark there.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

if sys.argv[0].endswith("links/probe_child.py"):
    with open(os.environ["PROBE_LOG"], "a") as log:
        print(os.getpid(), file=log)
    if (start := os.environ.get("PROBE_START")) and int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"]):
        os.abort() if start == "crash" else time.sleep(float(start))
    if "PROBE_COLD" in os.environ and not (mark := Path(os.environ["PROBE_COLD"], os.environ["RANK"])).exists():
        mark.touch()
        os.environ["SIMULATED_LINK_FAULT"] = "hang"
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.connect(f"\0{os.environ['PROBE_SERVER']}")
    socket.send_fds(server, [json.dumps([sys.argv, dict(os.environ)]).encode()], [int(sys.argv[1])])
    server.recv(1)
    os._exit(1)
