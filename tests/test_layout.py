"""The rules of CONTRIBUTING.md that import-linter cannot check."""

import ast
import functools
import inspect
import re
from pathlib import Path

import pytest

from safe_accelerate.patching.installer import import_function
from safe_accelerate.patching.table import OTHER_CHANGES, SUBSCRIPTIONS
from safe_accelerate.runtime import events, state
from safe_accelerate.settings import FEATURES

PACKAGE = Path(state.__file__).parents[1]
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
PRIVATE = re.compile(r"(?<![\w{])_[a-zA-Z]\w*(?<!__)\b")


@functools.cache
def trees():
    return {name: ast.parse(source) for name, source in SOURCES.items()}


def private_names(tree):
    """Attributes, imports and strings. Those of `self`, and those that the file defines, are ours."""
    ours = {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= {"_replace", "_make", "_asdict", "_fields", "_getframe", "_exit", "_fmt"}  # Python's
    ours |= {"_like", "_norm", "_Function"}  # endings of public names, and a type variable
    prose = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    prose |= {id(part) for node in ast.walk(tree) if isinstance(node, ast.JoinedStr) for part in node.values}
    found = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_ours = getattr(node.value, "id", None) in ("self", "cls") or isinstance(node.ctx, ast.Store)
            (ours if is_ours else found).update(PRIVATE.findall(node.attr))
        elif isinstance(node, ast.ImportFrom):
            found.update(PRIVATE.findall(" ".join([node.module or "", *(alias.name for alias in node.names)])))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in prose:
            found.update(PRIVATE.findall(node.value))
    return {name for name in found - ours if not name.startswith("_safe_")}


@pytest.mark.xdist_group("trees")
def test_private_upstream_names_lie_in_compat():
    # The first two use CPython's own. The probe's child can import nothing of ours, and only asks where torch._C lies.
    allowed = ("system/", "run.py", "links/probe_child.py", "compat/")
    outside = {name: private_names(tree) for name, tree in trees().items() if not name.startswith(allowed)}
    assert {name: found for name, found in outside.items() if found} == {}


@pytest.mark.parametrize(
    ("pattern", "owners"),
    [
        (r"\.(observe|strict)\b", {"runtime/mode.py"}),
        (r"\bStop\(", {"shutdown/policy.py"}),
        (
            r"os\._exit\(",
            {"shutdown/cleanup.py", "watchdog/failsafe.py", "links/probe_child.py", "system/sigterm_in_workers.py"},
        ),
        (
            r"\b(signal\.(signal|alarm|raise_signal|pthread_sigmask)|faulthandler\.\w+)\(",
            {f"system/{it}.py" for it in ("signals", "signal_log", "sigterm", "sigterm_in_workers")}
            | {"supervise/inbox.py"},
        ),
        (r"(signal\.signal|set_native_action|log_without_acting)\((signal\.)?SIGTERM", {"system/sigterm.py"}),
        (r"keys\.ONCE\b", {"store/once.py"}),
        (r"claim\(\"failure\"|set\(keys\.(FAILURE|STOP_REQUEST)\b", {"shutdown/failure.py"}),
        (r"os\.(replace|rename)\(|draft\.replace\(", {"system/atomic.py"}),
    ],
    ids=["OBSERVE and STRICT", "a stop", "the exit", "signals", "SIGTERM", "once", "a failure", "atomic writes"],
)
def test_only_its_owner_touches(pattern, owners):
    assert {name for name, source in SOURCES.items() if re.search(pattern, source)} == owners


def naming(field):
    return [(name, source) for name, source in SOURCES.items() if f".{field}" in source]


def test_each_field_of_the_ranks_state_is_written_by_the_file_that_it_names():
    named, writer = {}, None
    for line in inspect.getsource(state.RankState).splitlines():
        if comment := re.fullmatch(r"    # (\w+\.py)", line):
            writer = comment[1]
        elif field := re.match(r"    (\w+): ", line):
            named[field[1]] = {writer}
    assert named.keys() == state.RankState.__dataclass_fields__.keys()
    for field, writers in named.items():
        write = rf"\.{field}(\[.*\])?(, [\w.\[\]]+)* [-+|]?= |\.{field}\.(add|append|discard|pop)\("
        holder = r"(state\.current|\brank)"
        found = {Path(name).name for name, source in naming(field) if re.search(holder + f"({write})", source)}
        assert found <= writers, field


def test_a_forked_child_has_a_new_state_and_keeps_the_callbacks(run):
    run("""
        from safe_accelerate.runtime import state
        safe_accelerate.on_failure(print)
        set_seed(0)
        a = start()
        a.backward(torch.ones(1, requires_grad=True).sum())
        assert state.current.job and state.current.backwards and len(state.current)
        if (child := os.fork()) == 0:
            own = state.current
            os._exit(own.job is not None or own.backwards or len(own) or own.callbacks != [print])
        assert os.waitpid(child, 0)[1] == 0
        a.end_training()
    """).assert_healthy()


@pytest.mark.xdist_group("trees")
def test_each_module_says_what_it_does():
    assert [name for name, tree in trees().items() if not ast.get_docstring(tree)] == []


CHANGES_THE_PROCESS = re.compile(
    r"\bsetattr\(|wrap_function_wrapper\(|\bregister_\w*hook\(|\bsys\.\w+ = |\bos\._exit = |\.__init__ = "
    r"|os\.environ\[.*\] = |os\.environ\.(update|setdefault)\(|atexit\.register\(|(replaced|attribute)_here\("
    r"|faulthandler\.(enable|register)\(|\bsignal\.signal\(|library\.Library\(|\.set_timeout\(|\.__dict__\[.*\] = "
    r"|subprocess\.(Popen|run)\(|start_new_thread\(|threading\.Thread\("
)


def test_the_table_lists_each_file_that_changes_the_process():
    # These are programs of their own, but for the one with the helpers that the listed files call.
    others = (
        "cli/",
        "supervise/",
        "run.py",
        "links/probe_child.py",
        "failures/post_mortem.py",
        "patching/temporary.py",
    )
    found = {name for name, source in SOURCES.items() if CHANGES_THE_PROCESS.search(source)}
    listed = {row.file for row in OTHER_CHANGES}
    assert {name for name in found - listed if not name.startswith(others)} == set() and listed <= SOURCES.keys()


def test_no_feature_reads_a_field_of_the_ranks_state_that_another_writes():
    features = (
        "hangs",
        "failures",
        "checks",
        "checkpoints",
        "resume",
        "rescue",
        "timing",
        "links",
        "device_map",
        "supervise",
    )
    for field in state.RankState.__dataclass_fields__:
        use = rf"(state\.current|\brank)\.{field}\b"
        users = {name.partition("/")[0] for name, source in naming(field) if re.search(use, source)}
        writers = {name.partition("/")[0] for name, source in naming(field) if re.search(use + " = ", source)}
        assert writers.isdisjoint(features) or len(users.intersection(features)) == 1, field


def test_each_subscription_names_a_feature_an_event_and_a_function_and_each_event_has_one():
    assert {row.feature for row in SUBSCRIPTIONS} <= {"job", *FEATURES}
    assert {row.event for row in SUBSCRIPTIONS} == {e.name for e in vars(events).values() if type(e) is events.Event}
    assert all(callable(import_function(row.handler)) for row in SUBSCRIPTIONS)


def test_a_bug_in_one_subscriber_keeps_neither_the_next_nor_the_job_from_going_on(start):
    job = start("""
        from safe_accelerate.patching import table
        rows = [table.Subscription("job", "prepare", f"probes:{name}") for name in ("broken", "sound")]
        table.SUBSCRIPTIONS += tuple(rows)
        sys.modules["safe_accelerate.probes"] = probes = type(sys)("probes")
        probes.broken, probes.sound = lambda job: 1 / 0, lambda job: print("heard on", job.rank)
        a = start()
        a.prepare(torch.nn.Linear(2, 2))
        a.end_training()
    """, fresh=True)  # fmt: skip
    (outcome := job.finish(with_bugs=True)).assert_finished()
    assert (
        outcome.output.count("heard on 0") + outcome.output.count("heard on 1")
        == outcome.output.count("internal error in probes:broken")
        == 2
    )


@pytest.mark.parametrize(("rate", "suspects"), [("0.1", None), ("0.1 + (rank == 2)", [2])])
def test_the_check_in_contributing_md_works_as_written(run, tmp_path, rate, suspects):
    check, row = re.findall(r"```python\n(.*?)```", (PACKAGE.parent / "CONTRIBUTING.md").read_text(), re.DOTALL)
    (tmp_path / "rates.py").write_text(check)
    outcome = run(f"""
        from safe_accelerate import checks
        from safe_accelerate.patching import table
        checks.__path__.append({str(tmp_path)!r})
        table.SUBSCRIPTIONS += (table.{row.strip()},)
        a = start()
        optimizer = a.prepare(torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr={rate}))
        optimizer.step()
        a.wait_for_everyone()
        a.end_training()
    """, ranks=3, fresh=True)  # fmt: skip
    outcome.assert_finished()
    assert [report["suspects"] for report in outcome.reports] == ([suspects] if suspects else [])


def test_links_in_the_docs_lead_somewhere():
    for page in [*PACKAGE.parent.glob("*.md"), *PACKAGE.parent.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page


def test_steps_are_counted_with_the_drift_check_off(run):
    run("""
        from safe_accelerate.runtime import state
        a = start()
        model = torch.nn.Linear(2, 2)
        model, optimizer = a.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1))
        for _ in range(3):
            a.backward(model(torch.ones(2)).sum())
            optimizer.step()
        assert state.current.steps == 3
        a.end_training()
    """, DISABLE="drift").assert_healthy()  # fmt: skip


def test_the_watchdog_thread_imports_nothing_that_a_fork_could_find_half_done(run):
    run("""
        class Finder:
            def find_spec(self, name, *_):
                if threading.get_ident() != threading.main_thread().ident:
                    print("imported", name, "on a thread of safe_accelerate's")
        sys.meta_path.insert(0, Finder())
        set_seed(0)
        time.sleep(0.6)
        a = start()
        time.sleep(2 * rank)
        a.wait_for_everyone()
        a.end_training()
    """, fresh=True).assert_healthy()  # fmt: skip
