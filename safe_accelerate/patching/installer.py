"""Applies the table as its modules get imported, and undoes it."""

import functools
import pkgutil
import sys
import threading
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import wrapt

from ..log import contained, say
from .call import AppliedPatch, Call, stand_in
from .table import Patch

# Hooks that a guard has left on objects check this, since `uninstall` cannot remove them.
active_guards: set[str] = set()


def import_function(name: str) -> Any:
    """Imports and returns the function that the table names as "module:function"."""
    return pkgutil.resolve_name(f"safe_accelerate.{name}")


def _load_and_run(patch: Patch, call: Call) -> Any:
    """Imports a guard's code at its first call, so a script pays only for those that it reaches."""
    call.hook.wrapper = import_function(patch.wrapper)
    return call.hook.wrapper(call)


class _ModuleView(ModuleType):
    """Stands for a module inside one upstream module, so that a patch on it changes nobody else's calls."""

    def __init__(self, module: Any) -> None:
        super().__init__(module.__name__)
        self.__wrapped__ = module

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


class Installer:
    """Keeps the patches in force in line with the table, the settings and the modules imported so far."""

    def __init__(self, patches: Sequence[Patch]) -> None:
        self._patches = patches
        self._wanted: set[str] = set()
        self._disabled: set[str] = set()
        self._why_unwanted = "not installed"
        self._applied: dict[Patch, AppliedPatch] = {}
        self._left_out: dict[str, str] = {}
        self._awaited: set[str] = set()
        self._imported: set[str] = set()
        self._lock = threading.RLock()

    @property
    def is_installed(self) -> bool:
        return bool(self._wanted)

    def install(self, disabled: Iterable[str]) -> None:
        """Applies the patches of all features that are not disabled, and undoes the others.

        A patch whose module has not been imported yet is applied when it is.
        """
        with self._lock:
            self._disabled = {"", *disabled}
            self._wanted = {each.guard for each in self._patches if {each.feature, each.also} - self._disabled}
            self._why_unwanted = "left out by the DISABLE setting"
            self._undo([patch for patch in self._applied if patch.guard not in self._wanted])
            names = {name for patch in self._patches for name in (patch.package, patch.module)} - self._awaited
            self._awaited |= names
            self._imported |= names & sys.modules.keys()
            for name in names - self._imported:
                wrapt.register_post_import_hook(functools.partial(self._on_import, name), name)
            self._apply_what_is_ready()

    def uninstall(self, reason: str) -> None:
        """Undoes all patches. `status` then gives `reason` for every guard."""
        with self._lock:
            self._wanted, self._why_unwanted = set(), reason
            self._left_out.clear()
            self._undo(list(self._applied))

    def status(self) -> dict[str, str]:
        states: dict[str, str] = {}
        for patch in self._patches:
            if patch.guard not in self._wanted or patch.feature in self._disabled:
                states[patch.guard] = f"off: {self._why_unwanted}"
            elif patch.guard in self._left_out:
                states[patch.guard] = f"off: {self._left_out[patch.guard]}"
            elif patch in self._applied:
                states[patch.guard] = "on"
            else:
                states.setdefault(patch.guard, f"on once {patch.module} is imported")
        return states

    def _on_import(self, name: str, _module: object) -> None:
        with self._lock, contained("the import hook"):
            self._imported.add(name)
            self._apply_what_is_ready()

    def _apply_what_is_ready(self) -> None:
        """Applies patches once their whole package is imported, so that one pass finds every alias."""
        waiting = (patch for patch in self._patches if patch not in self._applied)
        ready = [patch for patch in waiting if {patch.package, patch.module} <= self._imported]
        for patch in ready:
            try:
                if patch.guard in self._wanted and patch.guard not in self._left_out and patch not in self._applied:
                    self._apply(patch)
            except Exception as error:
                self._leave_out(patch, f"{patch.target} cannot be patched: {error}")
        _rebind(self._swaps(ready))

    def _apply(self, patch: Patch) -> None:
        from packaging.specifiers import SpecifierSet

        version = str(sys.modules[patch.package].__version__)
        if not SpecifierSet(patch.versions).contains(version, prereleases=True):
            self._leave_out(patch, f"it needs {patch.package}{patch.versions}, and {version} is installed")
            return
        owner, _, original = wrapt.resolve_path(patch.module, patch.attribute)
        if patch.is_local:
            setattr(sys.modules[patch.module], owner.__name__, _ModuleView(owner))
        hook = AppliedPatch(
            original, functools.partial(_load_and_run, patch), patch.feature == "device_map", patch.only_while
        )
        factory: Any = lambda _original: stand_in(hook)  # noqa: E731
        hook.handle, self._applied[patch] = wrapt.wrap_object(patch.module, patch.attribute, factory), hook
        active_guards.add(patch.guard)

    def _leave_out(self, patch: Patch, reason: str) -> None:
        """Undoes all patches of this patch's guard, since a guard works only with all of them."""
        self._left_out[patch.guard] = reason
        self._undo([other for other in self._applied if other.guard == patch.guard])
        if not patch.is_minor:
            say(f"the {patch.guard} guard is off: {reason}")

    def _swaps(self, patches: Iterable[Patch]) -> list[tuple[object, object]]:
        """Returns each patched module-level function with its stand-in. Methods are left out."""
        functions = (self._applied.get(patch) for patch in patches if "." not in patch.attribute)
        return [(applied.original, applied.handle) for applied in functions if applied]

    def _undo(self, patches: list[Patch]) -> None:
        swaps = self._swaps(patches)
        for patch in reversed(patches):
            applied = self._applied.pop(patch)
            applied.active = False
            active_guards.discard(patch.guard)
            # Under another library's wrapper the stand-in has to stay, and only passes calls on.
            owner, _, function = wrapt.resolve_path(patch.module, patch.attribute)
            if isinstance(owner, _ModuleView):
                setattr(sys.modules[patch.module], owner.__name__, owner.__wrapped__)
            elif function is applied.handle:
                wrapt.unwrap_object(patch.module, patch.attribute, applied.handle)
        _rebind((handle, original) for original, handle in swaps)


def _rebind(swaps: Iterable[tuple[object, object]]) -> None:
    """Replaces each old object with the new one in every module's globals, to cover `from module import function`."""
    replacements = {id(old): new for old, new in swaps}
    for module in list(sys.modules.values()) if replacements else ():
        if issubclass(type(module), ModuleType):
            names = ModuleType.__getattribute__(module, "__dict__")  # a lazy module would load on plain access
            if not replacements.keys().isdisjoint(map(id, names.values())):
                names.update({name: replacements[id(old)] for name, old in names.items() if id(old) in replacements})
