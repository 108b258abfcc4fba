"""Trains train_unet.py on two CPU ranks, then plants a bug in it, without and with safe_accelerate, then kills it."""

import contextlib
import os
import queue
import re
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

SCRIPT = Path(__file__).with_name("train_unet.py")
HANG_SECONDS = 15


def train(folder, *arguments, guarded=True, supervised=False):
    """Shows the job's output less the launcher's. Returns its exit code, or None if it hung, and its checksums."""
    folder.mkdir()
    env = os.environ | {"SAFE_ACCELERATE": str(int(guarded)), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command = [*launcher, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", SCRIPT, *arguments]
    command = [sys.executable, "-m", "safe_accelerate", "supervise", "--"] * supervised + command
    job = subprocess.Popen(command, cwd=folder, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    lines, checksums = queue.Queue(), set()

    def read():
        for line in job.stdout:
            lines.put(line)
            checksums.update(re.findall(r"rank \d: weights.*", line))
        lines.put(None)

    threading.Thread(target=read, daemon=True).start()
    print("    starting two ranks ...", flush=True)
    try:
        return job.wait() if follow(lines) else None, checksums
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                process.kill()


def follow(lines):
    """False if the job goes quiet for good after it starts to validate."""
    validating_since, showing = None, True
    while True:
        try:
            line = lines.get(timeout=5)
        except queue.Empty:
            if validating_since:
                quiet = time.monotonic() - validating_since
                print(f"    ... no output for {quiet:.0f} s", flush=True)
                if quiet >= HANG_SECONDS:
                    return False
            continue
        if line is None:
            return True
        validating_since = time.monotonic() if "validating" in line else None
        showing = showing or line.startswith(("resuming", "safe_accelerate: starting attempt"))
        if showing or "Rescued:" in line:
            print(f"    {line}", end="", flush=True)
        showing = showing and not line.startswith("Full report")  # the launcher's own traceback follows


def main():
    with tempfile.TemporaryDirectory() as scratch:
        print("1/4  A healthy job, with safe_accelerate")
        code, uninterrupted = train(Path(scratch, "healthy"))
        if code != 0:
            sys.exit("The healthy job failed.")
        bug = ["--bug", "--images=512"]
        print("\n2/4  The same script with a planted bug, on accelerate alone")
        if train(Path(scratch, "upstream"), *bug, guarded=False)[0] is not None:
            sys.exit("accelerate alone was expected to hang, and did not.")
        print("    It would stay like this for 30 minutes, so the demo has killed it.")
        print("\n3/4  The same bug, with safe_accelerate")
        if not train(folder := Path(scratch, "bug"), *bug)[0] or not list(folder.glob("*/collective_mismatch-*.json")):
            sys.exit("The bug was not diagnosed.")
        print("\n4/4  The healthy job under `safe-accelerate supervise`. It saves every 10 steps, and is killed at 19")
        if train(folder := Path(scratch, "killed"), "--save-every=10", "--kill=19", supervised=True) != (
            0,
            uninterrupted,
        ):
            sys.exit("The restarted job did not end with the bits of the first.")
        if not (folder / "checkpoint.19").exists():
            sys.exit("The job was not rescued at that step.")
        print("    No finished step was lost, and the bits are those of the first job.")


if __name__ == "__main__":
    main()
