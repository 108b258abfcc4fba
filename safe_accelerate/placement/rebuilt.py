"""The lists and dicts that accelerate's own hook rebuilds for a compiled module.

dynamo traces this file, so it keeps to plain Python, and asks nothing about a value that the hook has not asked.
"""

from typing import Any

from .upstream import skipped_keys

Pairs = list[tuple[Any, Any]]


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
        theirs = contents(received)
        for key, part in contents(given).items():
            if key in theirs and key not in skip_keys:
                found += [(part, theirs[key]), *_within(part, theirs[key], skip_keys)]
    return found


def mutable(found: Pairs) -> Pairs:
    return [(given, received) for given, received in found if isinstance(given, (list, dict))]


def contents(container: Any) -> dict[Any, Any]:
    return dict(container.items()) if isinstance(container, dict) else dict(enumerate(container))


def unchanged_keys(before: dict[Any, Any], container: Any) -> list[Any]:
    return [key for key, part in contents(container).items() if key in before and _is_same(before[key], part)]


def is_changed(before: dict[Any, Any], container: Any) -> bool:
    return not len(before) == len(container) == len(unchanged_keys(before, container))


def _is_same(before: Any, after: Any) -> bool:
    if type(before) is not type(after):
        return False
    if isinstance(before, (int, float, str)):
        return bool(before == after or (before != before and after != after))  # NaN is not equal to itself
    return before is after
