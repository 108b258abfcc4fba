"""torch's compiler. Nothing here imports it, which takes seconds."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.fx import Node

_Function = TypeVar("_Function", bound=Callable[..., Any])
_RAISED_IN_TRACED_CODE = "FakeTensorObservedException"
_frames: Any = torch._C._dynamo.eval_frame
# In torch 2.6 and 2.7, each question for the evaluator drops a reference to the answer, until Python crashes.
CAN_RUN_BETWEEN_GRAPHS = torch.__version__ >= "2.8" and hasattr(_frames, "_FrameExecStrategy")

# None outside the compiler, and False where it only runs what it has already compiled.
evaluator: Callable[[], object] = _frames.get_eval_frame_callback if CAN_RUN_BETWEEN_GRAPHS else lambda: None
set_evaluator: Callable[[object], object] = _frames.set_eval_frame
is_exporting: Callable[[], bool] = getattr(torch.compiler, "is_exporting", lambda: False)


def is_active() -> bool:
    """True also in a frame that dynamo gave up on, since it would still trace whatever that frame calls."""
    return torch.compiler.is_dynamo_compiling() or bool(evaluator() or is_exporting())


def has_compiled_anything() -> bool:
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", None))


def compiles_autograd() -> bool:
    """Whether backward passes are compiled, with their hooks."""
    is_asked_for = getattr(sys.modules.get("torch._dynamo.config"), "compiled_autograd", False)
    return is_asked_for or getattr(
        sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False
    )


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether the module is compiled in place, so that a call enters the compiler before it reaches us."""
    return bool(getattr(module, "_compiled_call_impl", None)) or hasattr(module.forward, "_torchdynamo_orig_callable")


def while_tracing(function: _Function) -> _Function:
    """Makes dynamo call the function once, as it traces, and leave it out of the graph. It takes only constants."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def only_inlined(callees: bool = False) -> Callable[[_Function], _Function]:
    """Has the function traced only as part of its caller. Between graphs it runs as plain Python."""

    def mark(function: _Function) -> _Function:
        if CAN_RUN_BETWEEN_GRAPHS:
            action = _frames._FrameAction
            strategy = _frames._FrameExecStrategy(action.SKIP, action.SKIP if callees else action.DEFAULT)
            _frames.set_code_exec_strategy(function.__code__, strategy)
        return function

    return mark


def call_under(chosen: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Hands a call from plain Python back to the compiler."""
    before = set_evaluator(chosen)
    try:
        return function(*args, **kwargs)
    finally:
        set_evaluator(before)


def graph_break() -> None:
    torch._dynamo.graph_break()


def traced_value(node: Node) -> Any:
    """The fake tensor, or other value, that dynamo has worked out for a node."""
    return node.meta.get("example_value")


def is_failed_operation(error: Exception) -> bool:
    """Whether an operation failed, as opposed to dynamo's signals, such as a graph break."""
    return type(error).__name__ in ("TorchRuntimeError", _RAISED_IN_TRACED_CODE)


@contextlib.contextmanager
def kept_on_failure(node: Node) -> Iterator[None]:
    """Keeps a failed node with no users, which dynamo erases from torch 2.14. `finish_failure` has to follow."""
    node.users[node] = None
    try:
        yield
    finally:
        del node.users[node]


def finish_failure(error: Exception, node: Node, tracer: Any, repaired: bool) -> None:
    """Ends `kept_on_failure`: the traced code sees no exception, or the node goes as it would have."""
    if type(error).__name__ != _RAISED_IN_TRACED_CODE:
        return
    if repaired:
        tracer.exn_vt_stack.clear_current_exception()
    elif not node.users:
        node.graph.erase_node(node)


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


def is_tracing(tracer: Any, module: str, function: str | None = None) -> bool:
    while tracer is not None:
        if tracer.f_globals.get("__name__") == module and function in (None, tracer.f_code.co_name):
            return True
        tracer = getattr(tracer, "parent", None)
    return False


def is_in_main_graph(tracer: Any, *nodes: Node) -> bool:
    """Whether this is the main graph. Any other, such as a checkpoint's, may not write to its inputs."""
    return all(node.graph is tracer.output.root_tracer.graph for node in nodes)


def allows_no_break(tracer: Any) -> bool:
    return bool(tracer.output.root_tx.one_graph)


def notes(tracer: Any) -> list[Any]:
    """A list that lives as long as this trace."""
    return vars(tracer.output).setdefault("_safe_accelerate_notes", [])  # type: ignore[no-any-return]


def retrace(tracer: Any) -> Exception:
    """The exception that makes dynamo start its frame again. Nothing in that frame has run yet."""
    tracer.speculation_log.clear()
    restart: Exception = sys.modules["torch._dynamo.exc"].RestartAnalysis()
    return restart


def skip_frame(tracer: Any, reason: str) -> Exception:
    """The exception that makes dynamo leave its frame to Python."""
    tracer.output.root_tx.one_graph = True  # or torch 2.10 makes a graph break of it, if it is tracing a callee
    skip: Exception = sys.modules["torch._dynamo.exc"].SkipFrame(reason)
    return skip
