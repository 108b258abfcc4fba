"""Changes to the lists and dicts that accelerate's own hook rebuilds for a compiled module.

dynamo traces this file, so it keeps to plain Python, and asks nothing about a value that the hook has not asked.
"""

from typing import Any

from .. import settings
from .upstream import skipped_keys

Pairs = list[tuple[Any, Any]]
_Contents = list[dict[Any, Any]]


def pairs(hook: Any, given: Any, received: Any) -> Pairs:
    """Each value among the arguments, with what the module gets in its place."""
    from accelerate.hooks import AlignDevicesHook, SequentialHook

    hooks = hook.hooks if type(hook) is SequentialHook else [hook]
    if not all(type(each) is AlignDevicesHook for each in hooks):
        return []  # another hook may replace an argument on purpose
    skip_keys = [key for each in hooks for key in skipped_keys(each)]
    return _within(given[0], received[0], []) + _within(given[1], received[1], skip_keys)


def _within(given: Any, received: Any, skip_keys: list[str]) -> Pairs:
    found: Pairs = []
    if isinstance(given, (tuple, list, dict)) and not hasattr(given, "to"):
        theirs = _contents(received)
        for key, part in _contents(given).items():
            if key not in skip_keys:
                found += [(part, theirs[key]), *_within(part, theirs[key], skip_keys)]
    return found


def mutable(found: Pairs) -> Pairs:
    return [(given, received) for given, received in found if type(given) is list or type(given) is dict]


def snapshot(containers: Pairs) -> _Contents:
    return [_contents(received) for _, received in containers]


def pass_on(containers: Pairs, snapshots: _Contents) -> None:
    for position, (given, received) in enumerate(containers):
        before, after = snapshots[position], _contents(received)
        kept = [key for key, part in after.items() if key in before and _is_same(before[key], part)]
        if not (len(before) == len(kept) == len(after) or settings.current.observe):
            parts = after | {key: given[key] for key in kept}
            given.clear()
            given.extend(list(parts.values())) if type(given) is list else given.update(parts)


def _contents(container: Any) -> dict[Any, Any]:
    return dict(container.items()) if isinstance(container, dict) else dict(enumerate(container))


def _is_same(before: Any, after: Any) -> bool:
    if type(before) is not type(after):
        return False
    return bool(before == after) if isinstance(before, (int, float, str)) else before is after
