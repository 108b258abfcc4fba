"""A job is killed in a save, or its disk fills, and the same script starts again."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from harness import Forker, needs, needs_accelerate_1, programs
from harness.checkpoints import STATE, TRAIN, names, set_aside, tree

RESTART = (
    TRAIN
    + """
FIRST = os.environ["ATTEMPT"] == "1"
steps = lambda: int(optimizer.state_dict()["state"][0]["step"])
def newest():
    return max(os.listdir("out"), key=lambda name: int(name.split("-")[1]), default=None)
def resume(folder):
    a.load_state(folder, map_location="cpu")
    print(f"rank {rank} resumed at {steps()}")
def tear(size=25_000):
    limit_files(size)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
"""
)


class Attempts:
    """One script's runs in one folder."""

    def __init__(self, forker, path, ranks):
        self.forker, self.path, self.folder, self.ranks, self.count = forker, path, path.parent, ranks, 0
        self.cache = self.folder.parent / "cache"

    def start(self, env=None, **options):
        self.count += 1
        shutil.rmtree(self.folder / "safe_accelerate_reports", ignore_errors=True)
        env, options = {"ATTEMPT": self.count} | (env or {}), {"store": "torchrun"} | options
        return self.forker.start(self.path, self.folder, self.ranks, env, **options)

    def fail(self, **options):
        outcome = self.start(**options).finish()
        assert any(outcome.codes) and not outcome.hung, outcome.output
        return outcome

    def resume_at(self, step, **options):
        (outcome := self.start(**options).finish()).assert_finished()
        assert outcome.output.count(f"resumed at {step}\n") == self.ranks, outcome.output
        assert not list(self.folder.rglob(".safe_accelerate-*"))
        return outcome

    def move_to_a_new_container(self, seconds_later=120):
        shutil.rmtree(self.cache, ignore_errors=True)
        self.age(seconds_later)

    def age(self, seconds):
        for path in [
            each for name in ("out", "volume", "node0/out", "node1/out") for each in self.folder.glob(f"{name}/**/*")
        ]:
            os.utime(path, ns=(path.stat().st_mtime_ns - seconds * 10**9,) * 2)

    def move_to_another_host(self):
        for entry in self.cache.glob("safe_accelerate/saves/*"):
            entry.write_text(json.dumps(json.loads(entry.read_text()) | {"machine": "elsewhere"}))


@pytest.fixture
def attempts(forker, script):
    return lambda source, ranks=2: Attempts(forker, script(source, RESTART), ranks)


NUMBERED = """
    os.makedirs("out", exist_ok=True)
    {before}
    begin()
    if name := newest():
        resume(f"out/{{name}}")
    for number in (2, 3) if FIRST else ():
        step()
        if number == 3:
            a.wait_for_everyone()
            {fault}
        a.save_state(f"out/checkpoint-{{number}}")
    end()
"""
IN_THE_OPTIMIZER, IN_A_HOOK = "rank or tear()", "hook(lambda _: rank or kill())"
FAULTS = {
    "in a file": IN_THE_OPTIMIZER,
    "in a hook": IN_A_HOOK,
    "between two files": "optimizer.state_dict = lambda state=optimizer.state_dict(): rank or kill()",
    "before the main rank has begun": "rank or (time.sleep(0.5), kill())",
    "in the other rank's file": "rank and tear(5000)",
}


def numbered(fault=IN_THE_OPTIMIZER, before=""):
    return NUMBERED.format(fault=fault, before=before)


@pytest.mark.parametrize("is_new_container", [False, True], ids=["same host", "new container"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_script_that_parses_every_name_finds_the_complete_one(attempts, fault, is_new_container):
    (job := attempts(numbered(FAULTS[fault]))).fail()
    left = tree(job.folder / "out/checkpoint-3")
    if is_new_container:
        job.move_to_a_new_container()
    outcome = job.resume_at(2)
    assert outcome.output.count("checkpoint-3 is torn") == outcome.output.count("safe_accelerate:") == 1
    assert [tree(each) for each in set_aside(job.folder)] == [left]
    assert not list(job.cache.glob("safe_accelerate/saves/*"))


@pytest.mark.upstream
@pytest.mark.parametrize("fault", list(FAULTS)[:4])
def test_upstream_takes_the_torn_one(attempts, fault):
    (job := attempts(numbered(FAULTS[fault]))).fail(upstream=True)
    job.fail(upstream=True)


def test_the_import_alone_recovers_without_loading_torch(attempts):
    (job := attempts(numbered(), ranks=1)).fail()
    job.path.write_text("import safe_accelerate, os, sys\nprint(os.listdir('out'), 'torch' in sys.modules)")
    env = os.environ | {"XDG_CACHE_HOME": str(job.cache)}
    done = subprocess.run([sys.executable, job.path], cwd=job.folder, env=env, capture_output=True, timeout=60)
    assert done.stdout == b"['checkpoint-2'] False\n", done.stderr


@pytest.mark.parametrize("setting", ["SAFE_ACCELERATE_OBSERVE=1", "SAFE_ACCELERATE_DISABLE=checkpoints"])
def test_settings_that_leave_a_torn_one_alone(attempts, setting):
    (job := attempts(numbered(), ranks=1)).fail()
    job.fail(env=dict([setting.split("=")]))
    assert names(job.folder / "out") == ["checkpoint-2", "checkpoint-3"]


def test_another_script_can_still_take_the_weights_from_it(attempts, forker):
    (job := attempts(numbered(FAULTS["between two files"]), ranks=1)).fail()
    job.age(120)
    (other := job.folder / "evaluate.py").write_text(
        TRAIN + "from safetensors.torch import load_file\nload_file('out/checkpoint-3/model.safetensors')"
    )
    forker.start(other, job.folder, 1).finish().assert_finished()


def test_a_first_checkpoint_that_is_torn_is_set_aside_too(attempts):
    job = attempts("""
        os.makedirs("out", exist_ok=True)
        assert not os.listdir("out")
        begin()
        FIRST and rank == 0 and tear()
        a.save_state("out/latest")
        end()
    """)
    job.fail()
    job.start().finish().assert_finished()


def test_a_script_that_saves_only_models_finds_its_last_complete_one(attempts):
    job = attempts("""
        begin()
        for number in (1, 2) if FIRST else ():
            number == 2 and tear(1000)
            a.save_model(model, f"out/checkpoint-{number}")
        assert os.listdir("out") == ["checkpoint-1"]
    """, ranks=1)  # fmt: skip
    job.fail()
    job.start().finish().assert_finished()


def test_a_torn_one_that_was_passed_over_is_set_aside_where_rotation_would_delete_it(attempts):
    job = attempts("""
        begin(limit=1)
        FIRST or resume(None)
        a.save_state()
        FIRST and tear()
        a.save_state()
    """, ranks=1)  # fmt: skip
    job.fail()
    job.move_to_a_new_container(seconds_later=0)
    job.resume_at(1)
    assert names(job.folder / "out/checkpoints") == ["checkpoint_3"]
    assert names(*set_aside(job.folder)) == STATE[:2]


def test_a_last_save_by_the_main_rank_alone_from_the_usual_line_stays(attempts):
    job = attempts("""
        begin()
        for number in (1, 2, 3) if FIRST else ():
            step()
            if number < 3 or rank == 0:
                a.save_state(f"out/checkpoint-{number}")
        end()
    """)
    for _ in range(2):
        job.start().finish().assert_healthy()


def test_the_scripts_own_files_stay_where_a_first_save_into_their_folder_is_torn(attempts):
    job = attempts("""
        if FIRST:
            os.mkdir("out"), Path("out/notes.txt").touch()
        assert os.listdir("out") == ["notes.txt"]
        begin()
        FIRST and tear()
        a.save_state("out")
    """, ranks=1)  # fmt: skip
    job.fail()
    job.start().finish().assert_finished()
    assert names(*set_aside(job.folder)) == STATE[:2]


# What must not be moved.


def test_a_save_that_is_under_way_is_never_touched(attempts):
    stay = "hook(lambda _: (print('saving'), [time.sleep(0.05) for _ in iter(lambda: os.path.exists('go'), True)]))"
    job = attempts(numbered(stay, before="FIRST or (begin(), sys.exit())"), ranks=1)
    (first := job.start()).wait_for("saving")
    job.age(120)  # The journal shows that its process is alive.
    job.start().finish().assert_healthy()
    folder = job.folder / "out/checkpoint-3"
    while time.time() - folder.stat().st_mtime > 60:  # From another container only its heartbeat shows that.
        time.sleep(0.1)
    job.start(env={"XDG_CACHE_HOME": job.folder.parent / "other"}).finish().assert_healthy()
    job.move_to_another_host()
    job.start().finish().assert_finished()
    (job.folder / "go").touch()
    first.finish().assert_finished()
    assert names(folder) == STATE[:3] and not set_aside(job.folder)


def test_a_restart_on_another_host_waits_until_the_save_has_been_silent_for_long_enough(attempts):
    (job := attempts(numbered())).fail()
    job.move_to_another_host()
    job.age(55)
    job.resume_at(2)


def test_a_quick_restart_in_a_new_container_fails_as_retryable_and_the_next_one_works(attempts):
    (job := attempts(numbered(), ranks=1)).fail()
    job.move_to_a_new_container(seconds_later=0)
    report = job.fail().report
    assert report["retryable"] and "may still be under way" in report["advice"] and not set_aside(job.folder)
    job.age(120)
    job.resume_at(2)


def test_a_load_that_fails_sets_it_aside_where_the_script_names_no_output_folder(attempts):
    job = attempts(numbered(before="ProjectConfiguration = lambda _, **more: None"))
    job.fail()
    job.move_to_a_new_container()
    assert job.fail().report["retryable"]
    job.resume_at(2)


HEALTHY_ENDINGS = {
    "a model under the next number": "a.save_model(model, 'out/checkpoint-3')",
    "a save by the main rank alone": "rank or a.save_state('out/checkpoint-3')",
    "empty files and JSON lines": "hook(lambda f: [Path(f, 'a.pt').touch(), Path(f, 'b.json').write_text('1\\n2')])"
    "; a.save_state('out/checkpoint-3')",
    "an optimizer that the script deletes": "a.save_state('out/checkpoint-3'); a.wait_for_everyone()"
    "; rank or os.remove('out/checkpoint-3/optimizer.bin')",
    "logs of the next step": "os.makedirs('out/checkpoint-3', exist_ok=True); Path('out/checkpoint-3/log').touch()",
    "another job's folder": "os.makedirs('out/run_2', exist_ok=True); a.save_state('out/run_1')",
}


@pytest.mark.parametrize("name", HEALTHY_ENDINGS)
def test_what_a_script_has_left_on_purpose_is_not_taken_for_torn(attempts, name):
    job = attempts(f"""
        begin()
        if FIRST:
            a.save_state("out/checkpoint-2")
            step()
            {HEALTHY_ENDINGS[name]}
            a.wait_for_everyone()
            kill()
        end()
    """)
    job.fail()
    job.age(120)
    before = tree(job.folder / "out")
    job.start().finish().assert_healthy()
    shutil.rmtree(job.cache, ignore_errors=True)
    job.start().finish().assert_healthy()
    assert tree(job.folder / "out") == before


@pytest.mark.parametrize("folder", ["out/checkpoint-{number}", "out/latest"])
@needs_accelerate_1  # Before that, it raises a KeyError of its own for a lost RNG state.
def test_a_save_that_the_script_has_relied_on_stays_although_a_ranks_rng_state_is_lost(attempts, folder):
    job = attempts(f"""
        begin()
        if not FIRST:
            resume(Path("out/newest.txt").read_text())
        for number in (2, 3) if FIRST else ():
            step()
            if (rank, number) == (1, 3):
                hook(kill)
            a.save_state(folder := f"{folder}")
            rank or Path("out/newest.txt").write_text(folder)
        end()
    """)
    job.fail(store="launcher")
    job.resume_at(3)


@pytest.mark.parametrize("folder", ["out/checkpoint-{steps()}", "out/latest"])
@needs_accelerate_1  # Before that, it raises a KeyError of its own for a lost RNG state.
def test_a_save_by_the_main_rank_after_another_has_died_is_kept(attempts, folder):
    job = attempts(f"""
        begin()
        save = lambda: a.save_state(f"{folder}")
        if not FIRST:
            resume("out/" + max(os.listdir("out")))
            sys.exit(end())
        save()
        try:
            step()
            rank and kill()
            step()
        except RuntimeError:
            save()
            raise
    """)
    job.fail(store="launcher")
    job.resume_at(2)


# Saving over a folder.

LATEST = """
    begin()
    hook(lambda folder: rank or Path(folder, "step.json").write_text(str(steps())))
    hook(lambda folder: rank or torch.save(torch.full((2**21,), steps()), f"{{folder}}/ema.pt"))
    if not FIRST:
        resume("out/latest")
        assert Path("out/latest/step.json").read_text() == "2" and torch.load("out/latest/ema.pt")[0] == 2
    for number in (2, 3) if FIRST else ():
        step()
        if number == 3:
            a.wait_for_everyone()
            rank or shutil.copytree("out/latest", "before")
            a.wait_for_everyone()
            {fault}
        a.save_state("out/latest")
    end()
"""
OVER = {
    "in a hook's large file": "rank or tear(2**20)",
    "between two files": FAULTS["between two files"],
    "before the main rank has begun": FAULTS["before the main rank has begun"],
    "in the other rank's file": "rank and hook(lambda _: tear(14_000))",
    "by an error": "rank or hook(lambda _: 1 / 0)",
    "after a hook has emptied it": "rank or hook(lambda f: (time.sleep(0.3), os.system(f'rm {f}/*'), kill()))",
}


@pytest.mark.parametrize("is_new_container", [False, True], ids=["same host", "new container"])
@pytest.mark.parametrize("fault", OVER)
def test_the_old_files_come_back(attempts, fault, is_new_container):
    (job := attempts(LATEST.format(fault=OVER[fault]))).fail()
    assert names(job.folder / "out") == ["latest"]
    assert [each.stat().st_mode & 0o777 for each in job.folder.glob(".safe_accelerate-*")] == [0o700]
    if is_new_container:
        job.move_to_a_new_container()
    job.resume_at(2)
    assert tree(job.folder / "out/latest") == tree(job.folder / "before")
    assert all(
        (job.folder / "out/latest" / it).read_bytes() == (job.folder / "before" / it).read_bytes() for it in STATE
    )


@pytest.mark.parametrize("fault", ["between two files", "in a hook's large file"])
def test_a_quick_restart_in_a_new_container_waits_until_it_can_put_them_back(attempts, fault):
    (job := attempts(LATEST.format(fault=OVER[fault]))).fail()
    os.utime(job.folder / "out/latest")
    job.move_to_a_new_container(seconds_later=54)
    job.resume_at(2)


def test_an_old_entry_is_no_proof_about_a_save_that_another_host_is_making(attempts):
    stay = "hook(lambda _: (print('saving'), [time.sleep(0.05) for _ in iter(lambda: os.path.exists('go'), True)]))"
    job = attempts(f"""
        begin()
        if os.environ["ATTEMPT"] == "3":
            sys.exit()
        a.save_state("out/latest")
        hook(lambda folder: Path(folder, "optimizer.bin").unlink())
        hook(kill) if FIRST else {stay}
        a.save_state("out/latest")
    """, ranks=1)  # fmt: skip
    job.fail()
    for entry in job.cache.glob("safe_accelerate/saves/*"):
        os.utime(entry, (time.time() - 120,) * 2)
    job.age(120)
    (elsewhere := job.start(env={"XDG_CACHE_HOME": job.folder.parent / "other"})).wait_for("saving")
    job.start().finish().assert_healthy()
    assert not (job.folder / "out/latest/optimizer.bin").exists()
    (job.folder / "go").touch()
    elsewhere.finish().assert_finished()


def test_what_is_written_after_a_failed_save_stays(attempts):
    job = attempts("""
        if FIRST:
            os.mkdir("out"), Path("out/config.yaml").write_text("old")
        begin()
        if not FIRST:
            sys.exit(resume("out"))
        a.save_state("out")
        step()
        limit_files(25_000)
        try:
            a.save_state("out")
        except RuntimeError:
            limit_files(resource.RLIM_INFINITY)
            time.sleep(0.1)
            a.save_model(model, "out/final"), torch.save(1, "out/emergency.pt")
            Path("out/config.yaml").write_text("new")
    """, ranks=1)  # fmt: skip
    job.start().finish().assert_finished()
    job.resume_at(1)
    assert names(job.folder / "out") == ["config.yaml", "emergency.pt", "final", *STATE[:3]]
    assert (job.folder / "out/config.yaml").read_text() == "new" and names(job.folder / "out/final") == STATE[:1]


def test_a_folder_that_the_user_has_emptied_stays_empty(attempts):
    (job := attempts("    FIRST or sys.exit()" + LATEST.format(fault=IN_A_HOOK), ranks=1)).fail()
    for path in [*job.folder.glob(".safe_accelerate-*/manifest.json"), *job.cache.glob("safe_accelerate/saves/*")]:
        os.utime(path, (time.time() - 200,) * 2)
    shutil.rmtree(latest := job.folder / "out/latest")
    latest.mkdir()
    job.age(100)
    job.start().finish().assert_finished()
    assert names(latest) == [] and set(names(*set_aside(job.folder))) >= set(STATE[:3])


def test_a_rank_that_saves_after_the_store_has_died_with_the_main_one_keeps_its_old_file(attempts):
    (job := attempts(LATEST.format(fault="time.sleep(1) if rank else kill()"))).fail(store="rank 0")
    job.resume_at(2)
    before, after = (job.folder / name / STATE[3] for name in ("before", "out/latest"))
    assert after.stat().st_mtime_ns == before.stat().st_mtime_ns


def test_on_fuse_the_old_files_are_copied_and_come_back(attempts):
    fuse = """
    import psutil
    mount = psutil.disk_partitions(all=True)[0]._replace(mountpoint=os.getcwd(), fstype="fuse.sshfs")
    psutil.disk_partitions = lambda all: [mount]"""
    (job := attempts(fuse + LATEST.format(fault=OVER["between two files"]), ranks=1)).fail()
    assert {each.stat().st_nlink for each in (job.folder / "out/latest").iterdir()} == {1}
    job.resume_at(2)
    assert tree(job.folder / "out/latest") == tree(job.folder / "before")


def test_a_log_in_the_folder_keeps_its_last_lines(attempts):
    fault = "hook(lambda folder: (print('last words', file=log), kill()))"
    source = "    os.makedirs('out/latest', exist_ok=True); log = open('out/latest/log', 'a', buffering=1)"
    (job := attempts(source + LATEST.format(fault=fault), ranks=1)).fail()
    job.resume_at(2)
    assert (job.folder / "out/latest/log").read_text() == "last words\n"


def test_a_script_that_catches_the_error_can_load_the_old_files(attempts):
    attempts("""
        begin()
        a.save_state("out/latest")
        step()
        rank or limit_files(25_000)
        try:
            a.save_state("out/latest")
        except RuntimeError:
            limit_files(resource.RLIM_INFINITY)
        a.wait_for_everyone()
        resume("out/latest")
        end()
    """).resume_at(1)


def test_what_a_script_has_saved_in_another_way_after_the_error_is_not_taken_back(attempts):
    job = attempts("""
        begin()
        if FIRST:
            a.save_model(model, "out", safe_serialization=False)
            limit_files(5000)
            try:
                a.save_model(model, "out", safe_serialization=False)
            except RuntimeError:
                torch.save("small", "out/pytorch_model.bin")
        assert torch.load("out/pytorch_model.bin") == "small"
    """, ranks=1)  # fmt: skip
    for _ in range(2):
        job.start().finish().assert_finished()


@pytest.mark.parametrize("upstream", [False, pytest.param(True, marks=pytest.mark.upstream)])
@pytest.mark.parametrize("save", ["a.save(model.state_dict(), 'model/file')", "a.save_model(model, 'model', 9, False)"])
def test_a_file_or_a_model_that_is_saved_over(attempts, save, upstream):
    job = attempts(f"""
        begin()
        if FIRST:
            os.mkdir("model")
            {save}
            shutil.copytree("model", "before")
            step()
            tear(10_000)
            {save}
    """, ranks=1)  # fmt: skip
    job.fail(upstream=upstream)
    job.start(upstream=upstream).finish().assert_finished()
    assert (tree(job.folder / "model") == tree(job.folder / "before")) != upstream


def test_a_number_that_upstream_deletes_and_uses_again(attempts):
    job = attempts("""
        begin(limit=1)
        if not FIRST:
            sys.exit(resume(None))
        a.save_state()
        a.project_configuration.iteration = 0
        step()
        tear()
        a.save_state()
    """, ranks=1)  # fmt: skip
    job.fail()
    job.resume_at(1)


# Disks local to a node.

NODES = """
    os.environ |= {{"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}}
    os.makedirs(f"node{{rank}}", exist_ok=True)
    os.chdir(f"node{{rank}}")
    begin({limit}, save_on_each_node=True)
    if not FIRST:
        resume(None if {limit} else "out/" + max(os.listdir("out")))
    for number in (2, 3) if FIRST else ():
        step()
        if (rank, number) == (1, 3):
            hook(lambda _: (time.sleep(1), kill()))
        a.save_state(f"{folder}")
    end()
"""


@pytest.mark.parametrize("is_new_container", [False, True], ids=["same host", "new container"])
@pytest.mark.parametrize(("limit", "folder"), [(1, ""), (None, "out/checkpoint-{number}"), (None, "out/latest")])
def test_all_nodes_resume_from_one_step_when_only_one_had_finished(attempts, limit, folder, is_new_container):
    (job := attempts(NODES.format(limit=limit, folder=folder))).fail()
    if is_new_container:
        job.move_to_a_new_container()
    assert not job.resume_at(2).reports


# Real file systems.


def can_mount():
    return bool(shutil.which("unshare")) and not subprocess.run(["unshare", "-rm", "true"], check=False).returncode


MOUNT = """
def mount(*arguments):
    '''The mount is this process's own, and ends with it.'''
    assert ctypes.CDLL(None).unshare(0x20000) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    os.makedirs("out", exist_ok=True)
    subprocess.run(["mount", *arguments, "out"], check=True)
def grow(megabytes):
    global model, optimizer
    model = torch.nn.Linear(1024, 256 * megabytes)
    a.free_memory()
    model, optimizer = a.prepare(model, torch.optim.Adam(model.parameters()))
def step():
    a.backward(model(torch.ones(2, model.in_features)).sum())
    optimizer.step()
"""
needs_mounts = pytest.mark.skipif(os.geteuid() != 0 or not can_mount(), reason="needs to mount a file system")


@needs_mounts
@pytest.mark.parametrize("limit", [1, None], ids=["rotated", "saved over"])
@pytest.mark.parametrize(
    "growth",
    ["", "hook(lambda folder: torch.save(torch.ones(2**21 * (number > 0)), f'{folder}/ema.pt'))"],
    ids=["the optimizer", "a hook's file"],
)
def test_a_disk_that_upstream_fits_on_is_enough(run, limit, growth):
    """The first checkpoint has 4 MB, and the later ones 12."""
    outcome = run(f"""
        mount("-t", "tmpfs", "-o", "size={15 if limit else 17}m", "tmpfs")
        begin({limit})
        grow(4)
        {growth}
        for number in range(3):
            a.save_state("out/latest")
            {"" if growth else "step()"}
        a.load_state(None if {limit} else "out/latest")
        assert not list(Path("out").rglob(".*"))
    """, prelude=TRAIN + MOUNT, ranks=1)  # fmt: skip
    outcome.assert_finished()
    assert outcome.output.count("has no room") == outcome.output.count("safe_accelerate") == 1, outcome.output


@needs_mounts
@pytest.mark.parametrize("limit", [1, None], ids=["rotated", "saved over"])
def test_the_old_one_stays_if_the_new_one_cannot_fit_in_any_case(run, limit):
    outcome = run(f"""
        mount("-t", "tmpfs", "-o", "size=10m", "tmpfs")
        begin({limit})
        grow(4)
        a.save_state("out/latest")
        before = model.weight.clone()
        step()
        try:
            a.save_state("out/latest")
        except RuntimeError:
            a.load_state(None if {limit} else "out/latest")
        assert model.weight.equal(before)
    """, prelude=TRAIN + MOUNT, ranks=1)  # fmt: skip
    outcome.assert_finished()
    assert "No space left on device" in outcome.report["summary"]


@needs_mounts
def test_a_script_that_frees_room_after_a_full_disk_can_save_again(run):
    outcome = run("""
        mount("-t", "tmpfs", "-o", "size=17m", "tmpfs")
        begin()
        grow(4)
        a.save_state("out/latest")
        Path("out/cache").write_bytes(bytes(10 * 2**20))
        step()
        try:
            a.save_state("out/latest")
        except Exception:
            os.remove("out/cache")
            a.save_state("out/latest")
        a.load_state("out/latest")
        assert not os.path.exists("out/cache") and not list(Path("out").rglob(".*"))
    """, prelude=TRAIN + MOUNT, ranks=1)  # fmt: skip
    outcome.assert_finished()


@needs_mounts
@pytest.mark.parametrize("source", [numbered(), LATEST.format(fault=IN_A_HOOK)], ids=["numbered", "saved over"])
def test_an_output_folder_that_is_a_volume_of_its_own(forker, script, source):
    """Nothing can be renamed out of it."""
    volume = MOUNT.partition("def grow")[0] + "os.makedirs('volume', exist_ok=True)\nmount('--bind', 'volume')\n"
    (job := Attempts(forker, script(source, RESTART + volume), ranks=1)).fail()
    job.move_to_a_new_container()
    job.resume_at(2)
    assert len(names(job.folder / "volume")) == len(set_aside(job.folder)) == 1


# Trainer.

TRAINER = """
    import transformers
    class Model(torch.nn.Linear):
        def forward(self, features):
            return {{"loss": super().forward(features).square().mean()}}
    class Callback(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            print(f"resumed at {{state.global_step}}")
        def on_step_end(self, args, state, control, optimizer, **_):
            if FIRST and state.global_step == 3:
                {fault}
    os.makedirs("out", exist_ok=True)
    last = transformers.trainer_utils.get_last_checkpoint("out")
    options = dict(max_steps=4, save_steps=1, save_total_limit=1, use_cpu=True, report_to=[], disable_tqdm=True)
    arguments, rows = transformers.TrainingArguments("out", **options), [{{"features": torch.ones(64)}}] * 64
    trainer = transformers.Trainer(Model(64, 64), arguments, train_dataset=rows, callbacks=[Callback()])
    trainer.train(resume_from_checkpoint={resume})
    assert os.listdir("out") == ["checkpoint-4"]
"""


@pytest.fixture(scope="module")
def with_trainer():
    return Forker(programs.WITH_LIBRARIES)


@needs("peft")
class TestTrainer:
    @pytest.fixture
    def forker(self, with_trainer):
        return with_trainer

    @pytest.mark.parametrize("resume", ["last", "not FIRST"])
    @pytest.mark.parametrize(
        "fault",
        ["tear()", "optimizer.state_dict = kill", "os.mkdir('out/checkpoint-3'), kill()"],
        ids=["in a file", "between two files", "in a folder that a subclass has made"],
    )
    def test_a_quick_restart_in_a_new_container_passes_over_the_torn_one(self, attempts, fault, resume):
        (job := attempts(TRAINER.format(fault=fault, resume=resume), ranks=1)).fail()
        job.move_to_a_new_container(seconds_later=0)
        assert job.resume_at(2).output.count("checkpoint-2 is used instead") == 1
