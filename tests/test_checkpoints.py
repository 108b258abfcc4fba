"""Saves: healthy ones are as upstream's, and one that is killed or fails costs no checkpoint."""

import os
import textwrap

import pytest
from harness.programs import PRELUDE

TRAIN = PRELUDE + (
    """
import errno, json, resource, shutil
from pathlib import Path
from accelerate.utils import ProjectConfiguration
def begin(limit=None, timeout=None, **options):
    global a, model, optimizer
    a = start(timeout, project_config=ProjectConfiguration("out", automatic_checkpoint_naming=bool(limit),
                                                           total_limit=limit, **options))
    set_seed(0)
    model = torch.nn.Linear(64, 64)
    model, optimizer = a.prepare(model, torch.optim.AdamW(model.parameters()))
    step()
def step():
    a.backward(model(torch.ones(2, 64)).sum())
    optimizer.step()
def hook(function):
    a.register_save_state_pre_hook(lambda models, weights, folder: function(folder))
def kill(*_):
    print("FAULT NOW")
    os.kill(os.getpid(), signal.SIGKILL)
def limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
def end():
    a.wait_for_everyone()
    a.end_training()
"""
)
STATE = ["model.safetensors", "optimizer.bin", "random_states_0.pkl", "random_states_1.pkl"]


@pytest.fixture
def job(run):
    return lambda source, **options: run(source, prelude=TRAIN, **options)


def names(folder):
    return sorted(os.listdir(folder))


def tree(folder):
    """Less the RNG states' bytes, since pickle names their storages by address."""
    paths = [path for path in folder.rglob("*") if path.name != "train.py"]

    def describe(path):
        is_compared = path.is_file() and not path.name.startswith("random_states")
        return os.readlink(path) if path.is_symlink() else (path.stat().st_mode, is_compared and path.read_bytes())

    return {str(path.relative_to(folder)): describe(path) for path in paths}


HEALTHY = {
    "numbered, with rotation": """
        begin(limit=2)
        for _ in range(4):
            step()
            print(a.save_state())
            a.wait_for_everyone()
            assert a.project_dir == "out" and len(os.listdir("out/checkpoints")) <= 2
            a.wait_for_everyone()
    """,
    "hooks that read, append, rename and delete in a folder that is saved over": """
        begin()
        def habits(folder):
            if rank == 0:
                with open(os.path.join(folder, "history.txt"), "a") as file:
                    file.write(os.path.basename(folder) + str(len(Path(folder, "notes.txt").read_text())))
                with open(os.path.join(os.path.dirname(folder), "log.txt"), "a") as file:
                    file.write("x")
                if os.path.exists(weights := os.path.join(folder, "model.safetensors")):
                    os.replace(weights, weights + ".bak")
                shutil.rmtree(Path(folder, "stale"), ignore_errors=True)
        hook(habits)
        if rank == 0:
            os.makedirs("out/latest/stale/deep")
            Path("out/latest/stale/deep/file").touch()
            Path("out/latest/notes.txt").write_text("mine")
            Path("out/latest/optimizer.bin").touch(0o600)
            os.symlink("../log.txt", "out/latest/link")
        for _ in range(3):
            step()
            a.wait_for_everyone()
            assert a.save_state(Path("out/latest")) == Path("out/latest")
            Path(f"out/latest/after{rank}").touch()
    """,
    "a hook that uses the script's own path, and links to its folder": """
        begin()
        def habits(folder):
            torch.save(torch.ones(1), f"out/step_1/ema{rank}.pt")
            Path(f"out/step_1/step{rank}.txt").write_text("1")
            os.makedirs(f"out/step_1/code{rank}")
            shutil.copy2("train.py", f"out/step_1/code{rank}")
            if rank == 0:
                os.symlink(os.path.basename(folder), os.path.join(os.path.dirname(folder), "latest"))
                shutil.copy("train.py", Path(folder).parent / "copy.tmp")
                os.replace(Path(folder).parent / "copy.tmp", Path(folder).parent / "copy")
                (Path(folder).parent.parent / "above").touch()
        hook(habits)
        a.save_state("out/step_1")
    """,
    "a folder that is moved away while another rank has begun": """
        begin()
        def after_the_move(folder):
            while not os.path.exists("out/previous"):
                time.sleep(0.1)
            os.makedirs(folder, exist_ok=True)
        a.save_state("out/latest")
        step()
        if rank == 0:
            time.sleep(0.3)
            os.rename("out/latest", "out/previous")
        else:
            hook(after_the_move)
        a.save_state("out/latest")
    """,
    "files that their owner changes and then deletes or replaces during the save": """
        begin()
        def owner(_):
            if rank == 0:
                for name in ("journal", "log"):
                    with open(f"out/{name}", "a") as file:
                        file.write("more")
                os.remove("out/journal")
                os.rename("out/log", "out/log.1")
                Path("out/log").write_text("new")
        os.makedirs("out", exist_ok=True)
        for name in ("journal", "log"):
            Path("out", name).touch()
        a.wait_for_everyone()
        hook(owner)
        a.save_state("out")
    """,
    "odd paths": """
        begin()
        if rank == 0:
            os.makedirs("scratch/run")
            os.symlink("scratch/run", "link")
        a.wait_for_everyone()
        for path in ("link/../best", "./out//ü 100%s/", "x" * 255, "~/a") * 2:
            a.save_state(path)
    """,
    "hooks that work together": """
        begin()
        def habits(folder):
            if rank == 0:
                os.mkdir(f"{folder}/shards")
            a.wait_for_everyone()
            Path(f"{folder}/shards/{rank}").write_text(str(rank))
            a.wait_for_everyone()
            assert sorted(os.listdir(f"{folder}/shards")) == ["0", "1"]
        hook(habits)
        a.save_state("out/a")
    """,
    "a hook's barrier that the other rank meets after its save": """
        begin()
        hook(lambda _: rank or a.wait_for_everyone())
        a.save_state("out/a")
        if rank:
            a.wait_for_everyone()
    """,
    "each rank alone, in turn and at once": """
        begin()
        for number in range(2):
            if rank == number:
                a.save_state(f"out/turn{number}")
            step()
        for number in range(3):
            a.save_state(f"out/rank{rank}-{number}")
    """,
    "a rank that comes after the other has given up": """
        begin()
        while rank and not os.path.exists("out/a/model.safetensors"):
            time.sleep(0.1)
        a.save_state("out/a")
    """,
    "a disk for each node": """
        os.makedirs(f"node{rank}")
        os.chdir(f"node{rank}")
        begin(limit=1)
        for _ in range(2):
            assert os.path.exists(f"{a.save_state()}/random_states_{rank}.pkl")
    """,
    "the working folder, a symbolic link and a folder with a log in it": """
        begin()
        if rank == 0:
            os.makedirs("real/logs")
            os.symlink("real", "link")
        a.wait_for_everyone()
        with open(f"link/logs/{rank}", "w", buffering=1) as log:
            for folder in ("link", "link", ".", "."):
                step()
                a.save_state(folder)
                print(folder, file=log)
    """,
    "models and files saved over, and shards that go": """
        begin()
        big = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(3)))
        for size in ("20KB", "40KB", "1GB"):
            a.save_model(big, "out/model", max_shard_size=size, safe_serialization=False)
            a.wait_for_everyone()
            a.save([size], "out/file.pt")
            a.save([size], os.devnull)
    """,
    "a hook's thread that outlives the save": """
        begin()
        late = lambda folder: time.sleep(0.5) or Path(folder, f"late{rank}").touch()
        hook(lambda folder: threading.Thread(target=late, args=[folder]).start())
        a.save_state("out/a")
        a.save_state("out/b")
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_save_leaves_upstreams_files(job, name):
    source = textwrap.dedent(HEALTHY[name]) + "end()"
    ours, theirs = job(source), job(source, upstream=True)
    theirs.assert_finished()
    ours.assert_finished() if "thread" in name else ours.assert_healthy()
    assert tree(ours.folder) == tree(theirs.folder)
    assert "unfinished" not in ours.output


def test_many_saves_by_changing_sets_of_ranks(job):
    job("""
        begin(limit=2)
        config = a.project_configuration
        for number in range(int(os.environ.get("ROUNDS", 15))):
            config.automatic_checkpoint_naming, config.iteration = True, number
            assert len(os.listdir(a.save_state())) == 6
            config.automatic_checkpoint_naming = False
            assert os.path.exists(f"{a.save_state('out/latest')}/random_states_{rank}.pkl")
            if rank in (0, 2):
                assert os.path.exists(f"{a.save_state('out/pair')}/random_states_{rank}.pkl")
            a.save_model(model, "out/model")
            step()
        end()
        assert sorted(os.listdir("out")) == ["checkpoints", "latest", "model", "pair"], os.listdir("out")
    """, ranks=4).assert_healthy()  # fmt: skip


def test_logs_show_the_scripts_path_and_open_is_put_back(job):
    outcome = job("""
        import builtins, logging
        logging.basicConfig(level=logging.INFO)
        begin()
        before = builtins.open
        a.save_state("out/a")
        assert builtins.open is before
    """, ranks=1)  # fmt: skip
    outcome.assert_healthy()
    assert "Saving current state to out/a\n" in outcome.output


def test_a_save_adds_no_collective_and_the_main_rank_alone_waits_only_once(job):
    job("""
        from safe_accelerate.checkpoints import savers
        begin()
        count = lambda: dist.group.WORLD._get_sequence_number_for_group()
        before = count()
        a.save_state("out/all")
        assert count() == before
        waits, wait = [], savers.Together._wait
        savers.Together._wait = lambda *args: waits.append(args) or wait(*args)
        for number in range(4):
            step()
            if rank == 0:
                a.save_state(f"out/checkpoint-{number}")
        assert len(waits) <= 2, waits
        end()
    """).assert_healthy()


def test_each_file_is_flushed_before_it_has_its_name_and_the_name_before_the_old_one_goes(job):
    job("""
        begin(limit=1)
        a.save_state()
        flushed, fsync = [], os.fsync
        def note(descriptor):
            flushed.append((Path(f"/proc/self/fd/{descriptor}").resolve().name, os.listdir("out/checkpoints")))
            fsync(descriptor)
        os.fsync = note
        a.save_state()
        early = {name for name, seen in flushed if seen == ["checkpoint_0"]}
        assert early >= {"checkpoint_1", *os.listdir("out/checkpoints/checkpoint_1")}, flushed
        assert ("checkpoints", 2) in [(name, len(seen)) for name, seen in flushed]
    """, ranks=1).assert_healthy()  # fmt: skip


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("store", ["launcher", "rank 0"])
def test_a_rank_that_is_killed_in_a_save_costs_no_checkpoint_and_no_other_rank_returns(job, victim, store):
    outcome = job(f"""
        begin(limit=1)
        a.save_state()
        hook(lambda _: rank == {victim} and (time.sleep(0.3), kill()))
        a.save_state()
        print("returned")
    """, store=store)  # fmt: skip
    outcome.assert_stopped("rank_exited", [victim])
    assert "returned\n" not in outcome.output
    assert names(outcome.folder / "out/checkpoints") == ["checkpoint_0"]
    assert names(outcome.folder / "out/checkpoints/checkpoint_0") == STATE


@pytest.mark.parametrize(
    ("name", "limit"), [("open", 1), ("_set_up", 1), ("_commit_folder", 1), ("_commit_folder", None)]
)
def test_a_rank_that_is_killed_in_our_own_steps_costs_no_checkpoint(job, name, limit):
    outcome = job(f"""
        from safe_accelerate.checkpoints.staging import Staging
        begin({limit})
        a.save_state("out/checkpoints/checkpoint_0")
        a.wait_for_everyone()
        if rank:
            Staging.{name} = kill
        else:
            time.sleep(0.5)
            Staging.commit = lambda self, commit=Staging.commit: time.sleep(0.5) or commit(self)
        a.save_state("out/checkpoints/checkpoint_0")
        print("returned")
    """, after_fault=30)  # fmt: skip
    outcome.assert_stopped("rank_exited", [1])
    assert "returned\n" not in outcome.output and "in place" not in outcome.output
    assert [names(each) for each in outcome.folder.glob("out/checkpoints/checkpoint*")] == [STATE]


def test_a_rank_does_not_save_alone_once_the_store_has_gone_with_the_main_rank(job):
    outcome = job("""
        begin()
        for number in (1, 2):
            if number == 2:
                a.wait_for_everyone()
                time.sleep(0.5) if rank else kill()
            a.save_state(f"out/checkpoint-{number}")
    """, store="rank 0")  # fmt: skip
    outcome.assert_stopped("rank_exited", [0])
    assert names(outcome.folder / "out") == ["checkpoint-1"]


@pytest.mark.parametrize("late", [0, 1])
def test_a_late_rank_is_waited_for(job, late):
    outcome = job(f"""
        begin()
        if rank == {late}:
            work(1.5)
            hook(kill)
        a.save_state("out/checkpoint-1")
        step()
    """)
    outcome.assert_stopped("rank_exited", [late])
    assert not list(outcome.folder.glob("out/checkpoint*"))


def test_a_rank_that_came_too_late_once_still_waits_for_the_main_one(job):
    outcome = job("""
        begin()
        for number in (1, 2):
            while (rank, number) == (1, 1) and not os.path.exists("out/checkpoint-1"):
                time.sleep(0.1)
            if (rank, number) == (0, 2):
                time.sleep(0.5)
                hook(kill)
            a.save_state(f"out/checkpoint-{number}")
            step()
    """)
    outcome.assert_stopped("rank_exited", [0])
    assert [names(each) for each in outcome.folder.glob("out/checkpoint*")] == [STATE]


def test_a_save_whose_staging_folder_is_deleted_raises_and_deletes_nothing(job):
    outcome = job("""
        begin(limit=1)
        a.save_state()
        hook(lambda folder: (shutil.rmtree(Path(folder).parents[2]), os.makedirs(folder)))
        a.save_state()  # culprit
    """, ranks=1)  # fmt: skip
    outcome.assert_stopped("checkpoint_fault")
    assert names(outcome.folder / "out/checkpoints") == ["checkpoint_0"]


def test_a_handler_can_save_and_exit_during_a_save_of_the_same_name(job):
    outcome = job("""
        begin()
        def handler(*_):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            a.save_state("out/latest")
            sys.exit()
        signal.signal(signal.SIGUSR1, handler)
        hook(lambda _: signal.raise_signal(signal.SIGUSR1))
        a.save_state("out/latest")
    """, ranks=1)  # fmt: skip
    outcome.assert_healthy()
    assert names(outcome.folder / "out") == ["latest"] and names(outcome.folder / "out/latest") == STATE[:3]


def test_a_rank_that_hangs_in_a_save_ends_the_job_at_the_scripts_timeout(job):
    outcome = job("""
        begin(timeout=6)
        hook(lambda _: rank or time.sleep(600))  # culprit
        a.save_state("out/checkpoint-1")
        step()
    """)
    outcome.assert_stopped("rank_late", [0])
    assert not list(outcome.folder.glob("out/checkpoint*"))


def test_a_collective_in_one_ranks_hook_is_still_a_mismatch(job):
    job("""
        begin()
        hook(lambda _: rank or a.gather(torch.ones(3)))  # culprit
        a.save_state("out/checkpoint-1")
        end()
    """).assert_stopped("collective_mismatch")


def test_a_stop_does_not_wait_for_a_saving_rank_that_has_died_since(job):
    job("""
        begin()
        print("FAULT NOW")
        if rank == 0:
            def die_during_the_stop(_):
                while not os.path.exists("safe_accelerate_reports"):
                    work(0.1)
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGKILL)
            hook(die_during_the_stop)
            a.save_state("out/a")
        a.gather(torch.ones(rank))
    """, ranks=3, after_fault=40).assert_stopped("collective_mismatch")  # fmt: skip


def test_a_survivors_rng_state_does_not_go_into_the_checkpoint_before(job):
    outcome = job("""
        begin()
        a.save_state("out/latest")
        if rank == 0:
            shutil.copytree("out/latest", "before")
        a.wait_for_everyone()
        rank or kill()
        while not os.path.exists("safe_accelerate_reports"):
            time.sleep(0.1)
        time.sleep(0.5)
        torch.rand(1)
        a.save_state("out/latest")
    """)
    assert outcome.report["suspects"] == [0]
    before, after = (outcome.folder / name / STATE[3] for name in ("before", "out/latest"))
    assert after.read_bytes() == before.read_bytes()


def test_the_main_rank_can_save_after_the_other_has_died(job):
    outcome = job("""
        begin()
        try:
            rank and kill()
            step()
        except RuntimeError:
            a.save_state("out/emergency")
            raise
    """)
    outcome.assert_stopped("rank_exited", [1])
    assert names(outcome.folder / "out/emergency") == STATE[:3]


FULL = """
    begin(limit=1)
    a.save_state()
    if rank == 0:
        limit_files({size})
"""


@pytest.mark.parametrize("size", [10_000, 25_000], ids=["safetensors", "torch.save"])
def test_a_failed_save_keeps_the_last_checkpoint_and_says_why(job, size):
    outcome = job(FULL.format(size=size) + "    a.save_state()  # culprit\n    step()")
    outcome.assert_stopped("checkpoint_fault", [0])
    for words in ("out/checkpoints/checkpoint_1", "File too large", "GB are free"):
        assert words in outcome.report["summary"]
    assert outcome.codes[0] == 1 and not outcome.report["retryable"]
    assert names(outcome.folder / "out") == ["checkpoints"]
    assert names(outcome.folder / "out/checkpoints") == ["checkpoint_0"]


def test_a_failed_save_that_the_script_catches_is_a_warning_and_the_next_one_works(job):
    outcome = job("""
        begin()
        if rank == 0:
            limit_files(25_000)
        for number in range(3):
            try:
                a.save_state("out/latest")  # culprit
            except RuntimeError:
                assert rank == 0 and not os.path.exists("out/latest")
                limit_files(resource.RLIM_INFINITY if number else 25_000)
            step()
        end()
    """)
    outcome.assert_finished()
    assert (outcome.report["kind"], outcome.report["fatal"]) == ("checkpoint_fault", False)
    assert names(outcome.folder / "out") == ["latest"] and names(outcome.folder / "out/latest") == STATE


def test_an_error_that_is_not_the_disks_may_be_caught_in_silence(job):
    job("""
        begin()
        a.save(1, "file.pt")
        for path, thing in (("file.pt", lambda: 0), ("missing/file.pt", 1)):
            try:
                a.save(thing, path)
            except Exception as error:
                assert "unfinished" not in str(error)
        assert torch.load("file.pt") == 1 and sorted(os.listdir()) == ["file.pt", "train.py"]
    """, ranks=1).assert_healthy()  # fmt: skip


@pytest.mark.parametrize("upstream", [False, pytest.param(True, marks=pytest.mark.upstream)])
@pytest.mark.parametrize("save", ["a.save(model.state_dict(), 'model/file')", "a.save_model(model, 'model', 9, False)"])
def test_a_kill_leaves_no_torn_file_in_place_of_a_whole_one(job, save, upstream):
    outcome = job(f"""
        begin()
        os.mkdir("model")
        {save}
        shutil.copytree("model", "before")
        step()
        limit_files(10_000)
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        {save}
    """, ranks=1, upstream=upstream)  # fmt: skip
    assert outcome.codes == [-25]
    whole = {name: each for name, each in tree(outcome.folder / "model").items() if not name.startswith(".")}
    assert (whole == tree(outcome.folder / "before")) != upstream


def test_a_number_that_exists_raises_as_upstream_but_deletes_nothing(job):
    job("""
        begin(limit=2)
        a.save_state()
        a.save_state()
        a.project_configuration.iteration = 1
        a.wait_for_everyone()
        try:
            a.save_state()
        except ValueError as error:
            assert "out/checkpoints/checkpoint_1 (1) already exists" in str(error)
        assert sorted(os.listdir("out/checkpoints")) == ["checkpoint_0", "checkpoint_1"]
        a.wait_for_everyone()
        a.project_configuration.iteration = 0  # upstream deletes this one, and saves it anew
        Path("out/checkpoints/checkpoint_0/old").touch()
        a.wait_for_everyone()
        a.save_state()
        assert len(os.listdir("out/checkpoints/checkpoint_0")) == 4 and len(os.listdir("out/checkpoints")) == 2
        end()
    """).assert_healthy()


NO_RENAMES = """
def refuse(source, target, replace=os.replace):
    if os.path.isdir(source):
        raise OSError(errno.ENOSYS, "Function not implemented")
    replace(source, target)
os.replace = os.rename = refuse
"""
NO_ROOM = "shutil.disk_usage = lambda _, usage=shutil.disk_usage('.'): usage._replace(free=20_000)\n"


@pytest.mark.parametrize(
    ("disk", "limit", "words"),
    [(NO_RENAMES, 1, "cannot be renamed"), (NO_ROOM, 1, "is deleted first"), (NO_ROOM, None, "no room for a second")],
    ids=["no renames", "no room", "no room to save over"],
)
def test_where_staging_cannot_work_it_does_as_upstream_and_says_so_once(job, disk, limit, words):
    outcome = job(f"""{disk}
begin(limit={limit})
a.save_state("out/latest")
def check(folder):
    assert len(os.listdir("out/checkpoints")) <= ("unfinished" not in folder) if {limit} else folder == "out/latest"
hook(check)
for _ in range(2):
    saved = a.save_state("out/latest")
a.wait_for_everyone()
assert len(os.listdir(saved)) == 4 and len(os.listdir("out")) == len(os.listdir(saved.parent)) == 1
end()
""")
    outcome.assert_finished()
    assert outcome.output.count(words) == outcome.output.count("safe_accelerate") == 1, outcome.output


@pytest.mark.parametrize("setting", [{"DISABLE": "checkpoints"}, {"OBSERVE": "1"}, {"DISABLE": "hangs"}], ids=str)
def test_settings(job, setting):
    job(f"""
        begin()
        folders = []
        hook(folders.append)
        if rank == 0:
            a.save_state("out/a")
            assert (folders == ["out/a"]) == {"hangs" not in setting.values()}
        end()
    """, **setting).assert_healthy()  # fmt: skip
