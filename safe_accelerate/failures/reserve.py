"""Sets address space aside, so that a rank that has run out of memory can still make its report."""

import mmap
from dataclasses import dataclass

from ..runtime import events, state
from ..system import signals

_BYTES = 2**25


@dataclass
class _Reserve:
    """A mapping that is never written to. It takes no RAM, and counts only against limits such as `ulimit -v`."""

    mapping: mmap.mmap | None = None


def on_accelerator(_accelerator: object) -> None:
    """Makes the reserve, and imports the handlers of an error while there is memory for that."""
    if not (own := state.current[_Reserve]).mapping:
        events.ERROR.handlers()
        with signals.suppress(OSError):
            own.mapping = mmap.mmap(-1, _BYTES, access=mmap.ACCESS_COPY)


def release(*_event: object) -> None:
    """Gives the reserve back. Handles the ERROR event before any other handler, and the SHUT_DOWN event."""
    state.current[_Reserve].mapping = None
