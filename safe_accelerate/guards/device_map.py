"""Makes a model with a device_map give the one-device answer.

The work is done in `placement`, which is imported on first use: most jobs never split a model.
"""

import sys
from collections.abc import Mapping
from typing import Any

from .. import settings
from ..messages import say
from ..patching.call import Call


def add_hook_to_module(call: Call) -> Any:
    from ..placement import attach

    attach.before_hook(call.argument("module"))
    module = call()
    attach.after_hook(module)
    return module


def remove_hook_from_module(call: Call) -> Any:
    from ..placement import attach, whole

    module = call()
    attach.release(module)
    whole.release(module)
    return module


def dispatch_model(call: Call) -> Any:
    from ..placement import attach, maps, stored, upstream, whole

    model, device_map = call.argument("model"), call.argument("device_map")
    folder, loaded, unstored = call.argument("offload_dir"), [], {}
    if not settings.current.observe and isinstance(device_map, Mapping):
        if (index := stored.index_of(call.argument("offload_index"), folder, device_map)) is not None:
            loaded = stored.load_misplaced(model, device_map, index, folder, call.argument("state_dict") or ())
            unstored = stored.never_stored(model, device_map, index)
        elif folder is not None and stored.has_nothing_to_store(model, device_map):
            call.replace_argument("offload_index", {})
    maps.check_links(model, device_map)
    dispatched = call()
    whole.release(model)
    if upstream.hooks_of(model):
        stored.lend(model, unstored)
        attach.adopt(model)
    elif maps.names_one_accelerator(device_map):
        whole.adopt(model)
    if loaded:
        say(f"{loaded[0]} was left on disk, against the device_map; such weights are now loaded")
    return dispatched


def load_checkpoint_in_model(call: Call) -> Any:
    from ..placement import stored

    model, device_map = call.argument("model"), call.argument("device_map")
    groups = stored.tied_across_disk(model, device_map) if isinstance(device_map, Mapping) else []
    result = call()
    if not settings.current.observe:
        stored.tie_placeholders(model, groups)
    return result


def offload(call: Call) -> Any:
    from ..placement import attach

    model = call()
    attach.adopt(model)
    return model


def attach_align_device_hook(call: Call) -> Any:
    """Scripts call this to offload by hand. accelerate's own calls, recursive ones included, are covered above."""
    from ..placement import attach

    result = call()
    if not call.caller().f_globals.get("__name__", "").startswith("accelerate."):
        attach.adopt(call.argument("module"))
    return result


def transformers_device_map(call: Call) -> Any:
    """transformers does not call `dispatch_model` for a map that names one device."""
    from ..placement import maps, whole

    device_map = call()
    if maps.names_one_accelerator(device_map):
        whole.adopt(call.argument("model"))
    return device_map


def diffusers_no_split_modules(call: Call) -> Any:
    """diffusers refuses an automatic map to a model that does not say where it can be cut. Now any cut works."""
    from ..placement import maps

    try:
        return call()
    except ValueError as error:
        if settings.current.observe or "_no_split_modules" not in str(error):
            raise
    model = call.argument("self")
    say(f"{type(model).__name__} does not say where it may be split; its innermost blocks are kept whole")
    return maps.classes_to_keep_whole(model)


def peft_model(call: Call) -> Any:
    result = call()
    if _if_in_use("attach") and not settings.current.observe:
        from ..placement import adapters

        adapters.adopt(call.argument("self"), call.argument("model"), call.argument("peft_config"))
    return result


def checkpoint(call: Call) -> Any:
    return _carry_watch(call, "recompute_fn")


def reentrant_checkpoint(call: Call) -> Any:
    return _carry_watch(call, "run_function")


def script(call: Call) -> Any:
    """TorchScript would try to compile the hooks on a model that lies on one device."""
    if whole := _if_in_use("whole"):
        whole.release(call.argument("nn_module"))
    return call()


def traced_operation(call: Call) -> Any:
    """The compiler works out each operation's result here, and fails on operands that lie on two devices."""
    if not _if_in_use("forward"):
        return call()
    from ..placement import compiled, dynamo

    node, tracer = call.argument("node"), call.argument("tx")
    try:
        try:
            with dynamo.kept_on_failure(node):
                result = call()
        except RuntimeError as error:
            repaired = compiled.repair(error, node, tracer)
            dynamo.settle_failure(error, node, tracer, repaired)
            if not repaired:
                raise
            call.error = None
            result = call()
        compiled.follow(node, result, tracer)
    except compiled.LeaveToPython as leave:
        call.error = leave.signal  # or it would be taken for a bug in this guard
        raise leave.signal from None
    return result


def _carry_watch(call: Call, function: str) -> Any:
    if watch := _if_in_use("watch"):
        call.replace_argument(function, watch.carried(call.argument(function)))
    return call()


def _if_in_use(name: str) -> Any:
    return sys.modules.get(f"safe_accelerate.placement.{name}")
