"""Access to torch.compile's internals. This module does not import the compiler, which takes seconds."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch.fx import Node

_Function = TypeVar("_Function", bound=Callable[..., Any])
_RAISED_IN_TRACED_CODE = "FakeTensorObservedException"
_frames: Any = torch._C._dynamo.eval_frame
# In torch 2.6 and 2.7, each call of `get_eval_frame_callback` drops a reference to its result, until Python crashes.
CAN_RUN_BETWEEN_GRAPHS = torch.__version__ >= "2.8" and hasattr(_frames, "_FrameExecStrategy")

# Returns dynamo's frame callback: None outside the compiler, and False where it only runs already compiled code.
evaluator: Callable[[], object] = _frames.get_eval_frame_callback if CAN_RUN_BETWEEN_GRAPHS else lambda: None
# Sets that callback, and returns the one before. Before torch 2.8, this is the only safe way to learn what it was.
set_evaluator: Callable[[object], object] = _frames.set_eval_frame
# Returns whether a callback may be set. Before torch 2.8 it always says so, and the caller finds out by setting one.
may_be_compiling: Callable[[], object] = evaluator if CAN_RUN_BETWEEN_GRAPHS else partial(bool, True)
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def is_active() -> bool:
    """Returns whether torch is compiling or exporting.

    This is also true in a frame that dynamo gave up on, because dynamo would still trace whatever that frame calls.
    """
    return torch.compiler.is_dynamo_compiling() or bool(evaluator() or is_exporting())


def has_compiled_anything() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", None))


def compiles_autograd() -> bool:
    """Returns whether backward passes are compiled, together with their hooks."""
    is_asked_for = getattr(sys.modules.get("torch._dynamo.config"), "compiled_autograd", False)
    return is_asked_for or getattr(
        sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False
    )


def is_compiled(module: torch.nn.Module) -> bool:
    """Returns whether the module is compiled in place, so that a call enters the compiler before it reaches us."""
    return bool(getattr(module, "_compiled_call_impl", None)) or hasattr(module.forward, "_torchdynamo_orig_callable")


def while_tracing(function: _Function) -> _Function:
    """Makes dynamo call the function while tracing, and leave it out of the graph. Its arguments must be constants."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def only_inlined(callees: bool = False) -> Callable[[_Function], _Function]:
    """Returns a decorator that lets dynamo trace a function only as part of its caller.

    Between graphs the function runs as plain Python, and with `callees` so does everything that it calls.
    """

    def mark(function: _Function) -> _Function:
        if CAN_RUN_BETWEEN_GRAPHS:
            action = _frames._FrameAction
            strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
            _frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


def call_under(chosen: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` with dynamo's frame callback set to `chosen`, which hands the call back to the compiler."""
    before = set_evaluator(chosen)
    try:
        return function(*args, **kwargs)
    finally:
        set_evaluator(before)


def graph_break() -> None:
    torch._dynamo.graph_break()


def traced_value(node: Node) -> Any:
    """Returns the fake tensor, or other value, that dynamo has worked out for a node."""
    return node.meta.get("example_value")


def is_failed_operation(error: Exception) -> bool:
    """Returns whether the error is a traced operation's failure, and not a signal of dynamo's such as a graph break."""
    return type(error).__name__ in ("TorchRuntimeError", _RAISED_IN_TRACED_CODE)


@contextlib.contextmanager
def kept_on_failure(node: Node) -> Iterator[None]:
    """Keeps dynamo from erasing a failed node with no users, as it does from torch 2.14.

    After a failure, the caller must call `finish_failure`.
    """
    node.users[node] = None
    try:
        yield
    finally:
        del node.users[node]


def finish_failure(error: Exception, node: Node, tracer: Any, repaired: bool) -> None:
    """Completes `kept_on_failure`: hides the exception from the traced code if `repaired`, or else erases the node."""
    if type(error).__name__ != _RAISED_IN_TRACED_CODE:
        return
    if repaired:
        tracer.exn_vt_stack.clear_current_exception()
    elif not node.users:
        node.graph.erase_node(node)


def real_input(node: Node) -> object:
    """Returns the real object behind an input node of the graph, or None."""
    return getattr(node.meta.get("grapharg"), "example", None)


def trace(node: Node, tracer: Any) -> None:
    """Works out the fake value of a node that we have added to the graph."""
    node.meta["example_value"] = sys.modules["torch._dynamo.utils"].get_fake_value(node, tracer)


def traced_locals(tracer: Any, namespace: dict[str, Any], name: str) -> Iterator[Any]:
    """Yields the local variable `name` of each function being traced whose globals are `namespace`, innermost first."""
    while tracer is not None:
        if getattr(tracer, "f_globals", None) is namespace and name in tracer.symbolic_locals:
            yield tracer.symbolic_locals[name].realize().value
        tracer = getattr(tracer, "parent", None)


def is_tracing(tracer: Any, module: str, function: str | None = None) -> bool:
    """Returns whether dynamo is tracing inside the named Python module, or only inside its `function` if given."""
    while tracer is not None:
        if tracer.f_globals.get("__name__") == module and function in (None, tracer.f_code.co_name):
            return True
        tracer = getattr(tracer, "parent", None)
    return False


def is_in_main_graph(tracer: Any, *nodes: Node) -> bool:
    """Returns whether the nodes are in the main graph.

    A subgraph, such as a checkpoint's, may not write to its inputs.
    """
    return all(node.graph is tracer.output.root_tracer.graph for node in nodes)


def allows_no_break(tracer: Any) -> bool:
    return bool(tracer.output.root_tx.one_graph)


def notes(tracer: Any) -> list[Any]:
    """Returns a list for our own use that lives as long as the current trace."""
    return vars(tracer.output).setdefault("_safe_accelerate_notes", [])  # type: ignore[no-any-return]


def retrace(tracer: Any) -> Exception:
    """Returns the exception that makes dynamo trace its frame again. Nothing in that frame has run yet."""
    tracer.speculation_log.clear()
    restart: Exception = sys.modules["torch._dynamo.exc"].RestartAnalysis()
    return restart


def skip_frame(tracer: Any, reason: str) -> Exception:
    """Returns the exception that makes dynamo run its frame uncompiled."""
    # Otherwise torch 2.10 turns the exception into a graph break while it is tracing a callee.
    tracer.output.root_tx.one_graph = True
    skip: Exception = sys.modules["torch._dynamo.exc"].SkipFrame(reason)
    return skip
