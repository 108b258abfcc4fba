"""The private names of torch that placement needs. Those that have changed between versions have a fallback."""

import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.overrides import TorchFunctionMode


def _nothing() -> None:
    return None


mode_count: Callable[[], int | None] = getattr(torch._C, "_len_torch_function_stack", _nothing)
_mode_at: Any = getattr(torch._C, "_get_function_stack_at", lambda _position: None)
# A mode's own __exit__ and __enter__ do the same through two more frames, which shows on every call of a module.
pop_mode: Callable[[], object] = getattr(
    torch._C, "_pop_torch_function_stack", lambda: TorchFunctionMode().__exit__(None, None, None)
)
push_mode: Callable[[Any], object] = getattr(torch._C, "_push_on_torch_function_stack", TorchFunctionMode.__enter__)
frame_evaluator: Callable[[], object] = getattr(
    getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None), "get_eval_frame_callback", _nothing
)
_is_alias_of: Callable[[Tensor, Tensor], bool] = getattr(torch._C, "_is_alias_of", lambda _one, _other: True)
_is_exporting: Callable[[], object] = getattr(torch.compiler, "is_exporting", _nothing)

CONVERT = "_apply"  # the method behind a module's to(), cuda(), cpu() and half()
PLAIN = (Tensor, nn.Parameter)  # a subclass, such as a quantized weight, is more than its values


def top_mode() -> object:
    count = mode_count()
    return _mode_at(count - 1) if count else None


def compiler_is_watching() -> bool:
    """True also in a frame that dynamo gave up on, since it would still trace whatever that frame calls."""
    return torch.compiler.is_dynamo_compiling() or bool(frame_evaluator() or _is_exporting())


def version(tensor: Tensor) -> int | None:
    """A count of the writes to a tensor. Those made in inference mode keep none."""
    return None if tensor.is_inference() else getattr(tensor, "_version", None)


def may_share_memory(tensor: Tensor, other: Tensor) -> bool:
    """A quick test, which spares most calls the making of two storage objects."""
    try:
        return _is_alias_of(tensor, other)
    except RuntimeError:
        return False


def base(tensor: Tensor) -> Tensor:
    found: Tensor | None = getattr(tensor, "_base", None)
    return tensor if found is None else found


def is_saved_by_its_maker(tensor: Tensor) -> bool:
    # Asking the node itself would unpack the tensor, and so start a checkpoint's recomputation.
    return hasattr(type(tensor.grad_fn), "_saved_result")


def gradient_devices(context: Any) -> list[torch.device]:
    """Where autograd expects each gradient that a node has to return."""
    return [node._input_metadata[position].device for node, position in context.next_functions if node is not None]


def schemas(function: object) -> list[Any]:
    """The schemas of an operator from `torch.ops`; none for any other function."""
    if (schema := getattr(function, "_schema", None)) is not None:
        return [schema]
    return list(getattr(function, "_schemas", {}).values())


# The public iterators cost ten times as much as these tables, which are read on every call of a model.
children: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
parameters: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_parameters")
buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module.__dict__.get("_non_persistent_buffers_set", ())


def contents(modules: list[nn.Module]) -> tuple[list[nn.Module | None], list[Tensor | None]]:
    """The direct children and the own tensors of all these modules."""
    found_children: list[nn.Module | None] = []
    tensors: list[Tensor | None] = []
    for module in modules:
        tables = module.__dict__
        if table := tables.get("_modules"):
            found_children += table.values()
        if table := tables.get("_parameters"):
            tensors += table.values()
        if table := tables.get("_buffers"):
            tensors += table.values()
    return found_children, tensors


def drop_call_hooks(module: nn.Module, kind: type) -> None:
    """Remove a module's forward hooks and pre-hooks of one class, where no handle was kept."""
    for table in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = module.__dict__.get(table, {})
        for key in [key for key, hook in hooks.items() if isinstance(hook, kind)]:
            for flags in (table, f"{table}_with_kwargs", f"{table}_always_called"):
                module.__dict__.get(flags, {}).pop(key, None)


def traced_value(node: Node) -> Any:
    """The fake tensor, or other value, that dynamo has worked out for a node."""
    return node.meta.get("example_value")


def is_failed_operation(error: Exception) -> bool:
    """As opposed to dynamo's signals, such as a graph break."""
    return type(error).__name__ == "TorchRuntimeError"


def real_input(node: Node) -> object:
    return getattr(node.meta.get("grapharg"), "example", None)


def trace(node: Node, tracer: Any) -> None:
    node.meta["example_value"] = sys.modules["torch._dynamo.utils"].get_fake_value(node, tracer)


def traced_locals(tracer: Any, namespace: dict[str, Any], name: str) -> Iterator[Any]:
    """A local variable of each function of one Python module that dynamo is inside, innermost first."""
    while tracer is not None:
        if getattr(tracer, "f_globals", None) is namespace and name in tracer.symbolic_locals:
            yield tracer.symbolic_locals[name].realize().value
        tracer = getattr(tracer, "parent", None)


def is_tracing(tracer: Any, module: str, function: str) -> bool:
    while tracer is not None and (tracer.f_globals.get("__name__"), tracer.f_code.co_name) != (module, function):
        tracer = getattr(tracer, "parent", None)
    return tracer is not None


def is_in_main_graph(node: Node, tracer: Any) -> bool:
    """Any other, such as a checkpoint's, may not write to its inputs."""
    return node.graph is tracer.output.root_tracer.graph


def retrace(tracer: Any) -> Exception:
    """The exception that makes dynamo start its frame again. Nothing in that frame has run yet."""
    tracer.speculation_log.clear()
    restart: Exception = sys.modules["torch._dynamo.exc"].RestartAnalysis()
    return restart
