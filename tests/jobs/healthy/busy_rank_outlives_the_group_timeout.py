"""The main rank works for longer than the process group's timeout; upstream kills this healthy job."""

import safe_accelerate  # noqa: F401

import json
import time
from datetime import timedelta

from accelerate import Accelerator, InitProcessGroupKwargs

EXPECT = {"ends": "ok"}

accelerator = Accelerator(
    cpu=True, kwargs_handlers=[InitProcessGroupKwargs(backend="gloo", timeout=timedelta(seconds=5))]
)
with accelerator.main_process_first():
    until = time.monotonic() + (11 if accelerator.is_main_process else 0)
    while time.monotonic() < until:
        json.loads(json.dumps([{"text": str(number)} for number in range(2000)], indent=1))
        time.sleep(0.01)  # which leaves most of the core to other tests
accelerator.wait_for_everyone()
print("RANK DONE")
