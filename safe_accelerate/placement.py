"""Aliases the module names that version 0.1 used, so that a split model pickled by that version still loads."""

import sys

from .device_map import forward, install, placement

sys.modules.update({f"{__name__}.forward": forward, f"{__name__}.attach": install, f"{__name__}.state": placement})
