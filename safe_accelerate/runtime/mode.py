"""Says what the OBSERVE and STRICT settings allow. It does not import torch, so it can be used during our import."""

from .. import settings


def may_act() -> bool:
    """Returns whether we may repair, raise or wait, which is always unless OBSERVE is on."""
    return not settings.current.observe


def raises_on_warnings() -> bool:
    return settings.current.strict and may_act()
