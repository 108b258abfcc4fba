"""Upstream's rule chooses which checkpoints to delete. We put off a deletion in a rescue, or of the last one."""

import os
from pathlib import Path
from typing import Any

from ..patching.call import Call
from . import rescued, running


def rmtree(call: Call) -> Any:
    """Guards `shutil.rmtree` as accelerate's and Trainer's rotation call it. Nobody else's calls come here."""
    save, given = running.on_this_thread(), call.argument("path")
    is_folder = save and os.path.isdir(given) and not os.path.islink(given)  # Upstream refuses to delete a link.
    if rescued.keeps(given) or (save and is_folder and save.old_copy.put_off_deletion(Path(os.path.realpath(given)))):
        call.result = None
        return None
    return call()
