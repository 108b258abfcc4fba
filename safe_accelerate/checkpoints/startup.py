"""Starts recovery at import, the only moment that is sure to come before the script looks for its checkpoint."""

from .. import settings
from ..runtime import mode, state
from ..system import interpreter
from . import journal


def recover_after_last_run() -> None:
    """Recovers the saves of this script's earlier runs. If they left no entries, this only lists the journal."""
    state.current[journal.Script] = journal.Script()
    if "checkpoints" in settings.current.disable or not mode.may_act() or interpreter.is_importing_for_a_parent():
        return
    if entries := journal.of_this_script():
        from . import recovery

        recovery.from_journal(entries)
