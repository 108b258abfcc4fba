"""Holds back deletions by upstream's checkpoint rotation during a rescue, or when no complete copy would remain."""

import os
from pathlib import Path
from typing import Any

from ..patching.call import Call
from . import rescued, running


def rmtree(call: Call) -> Any:
    """Guards `shutil.rmtree`, only in accelerate's and Trainer's modules, and skips a deletion that must wait."""
    save, given = running.on_this_thread(), call.argument("path")
    is_folder = save and os.path.isdir(given) and not os.path.islink(given)  # Upstream refuses to delete a link.
    if rescued.keeps(given) or (save and is_folder and save.old_copy.put_off_deletion(Path(os.path.realpath(given)))):
        call.result = None
        return None
    return call()
