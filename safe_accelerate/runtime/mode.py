"""What OBSERVE and STRICT allow. It needs no torch, so the import itself can ask."""

from .. import settings


def may_act() -> bool:
    """Whether anything may be repaired, raised or waited for."""
    return not settings.current.observe


def raises_on_warnings() -> bool:
    return settings.current.strict and may_act()
