"""Guards the functions with which upstream writes tensors. Outside a running save's target they change nothing.

Each guard runs on the writing thread, backs up the file that is about to be replaced, and returns upstream's result.
"""

import functools
import sys
from typing import Any

from ..patching.call import Call
from ..runtime import state
from ..runtime.between_features import RescueStatus
from . import running


def on_write(call: Call) -> None:
    if state.current[running.Writing]:
        _write(call, call.argument("f"), call.argument("obj"), is_in_place=True)


def save_file(call: Call) -> Any:
    if state.current[RescueStatus].is_on:
        from . import rescued  # Most scripts that write safetensors never need it.

        rescued.before_write(call.argument("filename"))
    return _write(call, call.argument("filename"), call.argument("tensors"), _does_safetensors_write_in_place())


def create_stream(call: Call) -> Any:
    """Guards the function with which torch.distributed.checkpoint opens each file before writing to it."""
    if "w" in call.argument("mode") and (found := running.covering(call.argument("path"))):
        found[0].old_copy.before_write(found[1], is_in_place=True)
    return call()


@functools.cache
def _does_safetensors_write_in_place() -> bool:
    """Returns whether safetensors is older than 0.8, the version that began to write a temporary file and rename it."""
    from packaging.version import Version

    return Version(sys.modules["safetensors"].__version__).release < (0, 8)


def _write(call: Call, given: Any, thing: Any, is_in_place: bool) -> Any:
    """Backs up the file and makes the call. Retries once if the disk was full only because we kept the old copy."""
    if (found := running.covering(given)) is None:
        return call()
    save, path = found
    save.old_copy.before_write(path, is_in_place)
    try:
        return call()
    except Exception as error:
        if not save.old_copy.make_room_after(error, path, thing):
            raise
    call.error = None
    return call()
