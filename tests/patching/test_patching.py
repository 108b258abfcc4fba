import pkgutil
import subprocess
import sys
import textwrap
import types
import weakref

import pytest
from harness import job_environment, needs

from safe_accelerate.patching.call import AppliedPatch, stand_in
from safe_accelerate.patching.installer import Installer
from safe_accelerate.patching.table import PATCHES, Patch

CHECK_ALL = """
    import importlib, inspect, copy, pickle, wrapt
    from safe_accelerate.patching.table import PATCHES
    def patched():
        found = {}
        for patch in PATCHES:
            function = wrapt.resolve_path(importlib.import_module(patch.module), patch.attribute)[2]
            function = getattr(function, "__func__", function)
            found[patch] = function if function.__code__.co_name.startswith("guarded_") else None
        return found
"""


def python(source, **env):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=job_environment(**env), capture_output=True, text=True, timeout=170)
    assert done.returncode == 0, done.stderr
    assert "internal error" not in done.stderr
    return done.stdout


def test_every_row_has_its_own_target_and_a_wrapper_that_exists():
    assert all(callable(pkgutil.resolve_name(f"safe_accelerate.{patch.wrapper}")) for patch in PATCHES)
    assert len({patch.target for patch in PATCHES}) == len(PATCHES)


def test_the_import_alone_loads_no_framework_and_starts_no_thread():
    loaded = python("""
        import safe_accelerate, sys, threading
        assert threading.active_count() == 1
        print(*sys.modules)
    """).split()
    assert not {"torch", "accelerate", "numpy", "psutil"} & set(loaded)


@needs("diffusers")
def test_imported_first_every_row_applies_and_undoes():
    python("\n    import safe_accelerate" + CHECK_ALL + """
    import threading, torch
    assert all(patched().values()), patched()
    assert set(safe_accelerate.status().values()) == {"on"}, safe_accelerate.status()
    assert threading.active_count() == 1 and not torch.cuda.is_initialized()
    for function in patched().values():
        assert inspect.signature(function) == inspect.signature(function.__wrapped__)
        assert function.__doc__ == function.__wrapped__.__doc__
        assert copy.deepcopy(function) is function
    from transformers import set_seed as theirs
    from diffusers.training_utils import set_seed as diffusers_own
    assert all(pickle.loads(pickle.dumps(each)) is each for each in (theirs, diffusers_own))
    safe_accelerate.uninstall()
    assert not any(patched().values()) and not hasattr(theirs, "__wrapped__")
    assert all(state.startswith("off") for state in safe_accelerate.status().values())
    safe_accelerate.install(), safe_accelerate.install()
    assert all(patched().values()) and not hasattr(theirs.__wrapped__, "__wrapped__")
    """)  # fmt: skip


def test_imported_last_it_finds_names_that_are_already_bound(run):
    outcome = run("""
        import threading, torch
        from accelerate.utils import set_seed as seed_everything
        import safe_accelerate
        torch.manual_seed = lambda seed: threading.Event().wait()
        seed_everything(1)  # culprit
    """, ranks=1, prelude="", TIMEOUT="2")  # fmt: skip
    outcome.assert_stopped("stuck_call")


def test_imported_after_the_group_exists_it_still_guards(run):
    outcome = run("""
        import torch
        from accelerate import Accelerator
        a = Accelerator(cpu=True)
        import safe_accelerate
        a.gather(torch.ones(1)) if a.is_main_process else a.wait_for_everyone()  # culprit
    """, prelude="")  # fmt: skip
    outcome.assert_stopped("collective_mismatch")


def test_switches(run):
    source = """
        import accelerate.utils
        print(hasattr(set_seed, "__wrapped__"), safe_accelerate.status()["seed"])
        safe_accelerate.configure(disable=[])
        print(hasattr(accelerate.utils.set_seed, "__wrapped__"))
    """
    assert run(source, ranks=1, DISABLE="seed").output.startswith("False off: left out by the DISABLE setting\nTrue\n")
    assert run(source, ranks=1, env={"SAFE_ACCELERATE": "Off"}).output.startswith(
        "False off: SAFE_ACCELERATE=0\nFalse\n"
    )


def test_patched_functions_survive_fork_spawn_and_compile(run):
    run("""
        import pickle
        from accelerate.utils import gather, reduce
        if __name__ == "__main__":
            a = start()
            for method in ["fork", "spawn"][: 2 - rank]:
                options = dict(num_workers=1, worker_init_fn=set_seed, multiprocessing_context=method)
                assert len(list(torch.utils.data.DataLoader(range(3), **options))) == 3
            assert pickle.loads(pickle.dumps(gather)) is gather
            model = torch.compile(a.prepare(torch.nn.Linear(2, 2)), backend="eager")
            @torch.compile(backend="eager")
            def step(x):
                loss = model(x).sum()
                a.backward(loss)
                a.wait_for_everyone()
                return reduce(x * 2, "sum"), a.gather(x)
            for _ in range(3):
                total, both = step(torch.ones(2) * rank)
                assert total.tolist() == [2, 2] and both.tolist() == [0, 0, 1, 1]
            a.end_training()
    """).assert_finished()


def double(call):
    return call() * 2


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    exec("__version__ = '1.5.0.dev0'\ndef one(): return 1\ndef two(): return 2", vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setitem(sys.modules, "safe_accelerate.wrappers", sys.modules[__name__])
    return module


@pytest.mark.parametrize(
    ("target", "versions", "why"),
    [("library:two", ">=2", "needs library>=2, and 1.5.0.dev0 is installed"), ("library:gone", ">=1", "gone")],
)
def test_a_guard_that_does_not_fit_is_rolled_back_and_says_why(library, target, versions, why):
    rows = [("half", "library:one", ">=1"), ("half", target, versions), ("whole", "library:two", ">=1,<2")]
    installer = Installer([Patch(guard, name, "wrappers:double", wanted) for guard, name, wanted in rows])
    installer.install([])
    assert (library.one(), library.two()) == (1, 4)
    assert why in installer.status()["half"]
    assert installer.status()["whole"] == "on"


def test_under_another_wrapper_an_undone_patch_only_passes_calls_on(library):
    installer = Installer([Patch("guard", "library:one", "wrappers:double", ">=1")])
    installer.install([])
    inner = library.one
    library.one = lambda: inner() + 10
    installer.uninstall("done")
    assert library.one() == 11


@pytest.mark.parametrize("bug_comes", ["before", "after"])
def test_a_bug_in_a_guard_is_logged_once_and_the_original_runs_once(monkeypatch, caplog, bug_comes):
    monkeypatch.setattr("safe_accelerate.log._bugs_logged", set())
    calls = []

    def original(value):
        calls.append(value)
        return 1 / value

    def guard(call):
        try:
            if bug_comes != "before":
                call()
        finally:
            raise KeyError("a bug of ours")

    patched = stand_in(AppliedPatch(original, guard))
    assert patched(2) == patched(2) == 0.5
    with pytest.raises(ZeroDivisionError):
        patched(0)
    assert calls == [2, 2, 0]
    assert len(caplog.records) == 1
    caplog.clear()


def test_a_handler_whose_import_has_failed_once_is_imported_at_the_next_event(start):
    source = """
        import resource
        from safe_accelerate.runtime import events
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        events.CLIP.emit(None)
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        assert "safe_accelerate.checks.nonfinite.check" not in sys.modules
        events.CLIP.emit(None)
        assert "safe_accelerate.checks.nonfinite.check" in sys.modules
    """
    start(source, ranks=1, fresh=True).finish(with_bugs=True).assert_finished()


def test_an_error_through_a_guard_keeps_nothing_alive():
    class Batch:
        pass

    def out_of_memory(batch):
        raise RuntimeError("out of memory")

    batch = Batch()
    alive = weakref.ref(batch)
    try:
        stand_in(AppliedPatch(out_of_memory, lambda call: call()))(batch)
    except RuntimeError:
        del batch
    assert alive() is None


def test_a_group_with_no_real_peers_is_not_adopted(tmp_path):
    python(f"""
        import threading, torch.distributed as dist, torch.testing._internal.distributed.fake_pg
        dist.init_process_group("fake", store=dist.FileStore({str(tmp_path / "store")!r}, 4), rank=1, world_size=4)
        import safe_accelerate
        dist.barrier()
        assert threading.active_count() == 1
    """)
