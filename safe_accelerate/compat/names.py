"""The prefixes that torch's wrappers put into the names of a model's tensors."""

import re

COMPILED = "_orig_mod."
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def without_wrappers(name: str) -> str:
    """Returns the name without any prefix of DDP, FSDP, torch.compile or activation checkpointing."""
    return _WRAPPERS.sub("", name)
