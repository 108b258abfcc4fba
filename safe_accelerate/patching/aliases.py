"""Names that `from module import function` bound before the function was patched, or while it was."""

import sys
from collections.abc import Iterable
from types import ModuleType


def rebind(swaps: Iterable[tuple[object, object]]) -> None:
    """Point every module-level name of each old object at the new one."""
    replacements = {id(old): new for old, new in swaps}
    if not replacements:
        return
    for module in list(sys.modules.values()):
        if not issubclass(type(module), ModuleType):
            continue
        names = ModuleType.__getattribute__(module, "__dict__")  # a lazy module would load on plain access
        if not replacements.keys().isdisjoint(map(id, names.values())):
            names.update({name: replacements[id(old)] for name, old in names.items() if id(old) in replacements})
