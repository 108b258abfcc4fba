"""Runs at the import, which is the one moment that surely comes before the script looks for its checkpoint."""

from .. import settings
from ..runtime import mode, state
from ..system import interpreter
from . import journal


def recover_after_last_run() -> None:
    """Costs one listing of the journal, unless an earlier run of this script has left entries in it."""
    state.current[journal.Script] = journal.Script()
    if "checkpoints" in settings.current.disable or not mode.may_act() or interpreter.is_importing_for_a_parent():
        return
    if entries := journal.of_this_script():
        from . import recovery

        recovery.from_journal(entries)
