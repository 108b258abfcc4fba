"""Every patch that the import makes. No function is patched twice."""

from typing import NamedTuple


class Patch(NamedTuple):
    guard: str  # its patches go on and off together; the part before a dot is its name in DISABLE
    target: str  # module:attribute
    wrapper: str  # module:function inside this package; takes a `Call`
    versions: str  # of the package that holds the target

    @property
    def feature(self) -> str:
        return self.guard.partition(".")[0]

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def attribute(self) -> str:
        return self.target.partition(":")[2]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


TORCH = ">=2.5,<3"
ACCELERATE = ">=0.32.1,<2"
TRANSFORMERS = ">=4.40,<6"
DIFFUSERS = ">=0.30,<2"

PATCHES: tuple[Patch, ...] = (
    # Split models.
)
