"""Lets a split model that version 0.1 pickled whole be loaded: it names these modules."""

import sys

from .device_map import forward, install, placement

sys.modules.update({f"{__name__}.forward": forward, f"{__name__}.attach": install, f"{__name__}.state": placement})
