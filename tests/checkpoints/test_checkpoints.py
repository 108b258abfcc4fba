"""Saves: healthy ones are as upstream's, and one that fails says what is intact."""

import textwrap

import pytest
from harness.checkpoints import STATE, TRAIN, names, tree


@pytest.fixture
def job(run):
    return lambda source, **options: run(source, prelude=TRAIN, **options)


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
    "a hook that lists its folder and the parent, as the main rank alone saves over it": """
        begin()
        def habits(folder):
            a.save([1], os.path.join(folder, "extra.pt"))
            with open("listings.txt", "a") as file:
                print(folder, sorted(os.listdir(folder)), sorted(os.listdir("out")), file=file)
        hook(habits)
        for _ in range(3):
            step()
            rank or a.save_state("out/latest")
    """,
    "large files with another owner, another mode and a second name": """
        begin()
        large = lambda number: torch.full((2**21,), float(number))
        hook(lambda folder: rank or [torch.save(large(number), f"{folder}/{name}.pt") for name in ("ema", "linked")])
        for number in range(3):
            a.save_state("out/latest")
            if (rank, number) == (0, 0):
                os.chmod("out/latest/ema.pt", 0o640)
                os.geteuid() or os.chown("out/latest/ema.pt", 1234, 4321)
                os.link("out/latest/linked.pt", "out/served.pt")
            a.wait_for_everyone()
    """,
    "a number that automatic naming deletes and uses again": """
        begin(limit=1)
        for _ in range(2):
            a.project_configuration.iteration = 0
            rank and time.sleep(1)  # or it would find the folder that the main rank is about to delete
            a.save_state()
            a.wait_for_everyone()
            Path(f"out/checkpoints/checkpoint_0/old{rank}{_}").touch()
            a.wait_for_everyone()
    """,
    "saves on two threads at once": """
        begin()
        def save(name):
            for _ in range(20):
                a.save_model(model.module, f"out/{name}")
                a.save([name], f"out/{name}.pt")
        threads = [threading.Thread(target=save, args=[name]) for name in "ab"]
        [each.start() for each in threads], [each.join() for each in threads]
    """,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_save_leaves_upstreams_files(job, name):
    source = textwrap.dedent(HEALTHY[name]) + "end()"
    ours, theirs = job(source), job(source, upstream=True)
    theirs.assert_finished()
    ours.assert_healthy()
    assert tree(ours.folder) == tree(theirs.folder)
    assert not list(ours.folder.parent.glob("cache/safe_accelerate/saves/*.saving"))


def test_many_saves_by_changing_sets_of_ranks(job):
    outcome = job("""
        begin(limit=2)
        config = a.project_configuration
        for number in range(int(os.environ.get("ROUNDS", 15))):
            config.automatic_checkpoint_naming, config.iteration = True, number
            saved = a.save_state()
            a.wait_for_everyone()
            assert len(os.listdir(saved)) == 6
            config.automatic_checkpoint_naming = False
            assert os.path.exists(f"{a.save_state('out/latest')}/random_states_{rank}.pkl")
            if rank in (0, 2):
                assert os.path.exists(f"{a.save_state('out/pair')}/random_states_{rank}.pkl")
            a.save_model(model, "out/model")
            step()
        end()
        assert sorted(os.listdir("out")) == ["checkpoints", "latest", "model", "pair"], os.listdir("out")
    """, ranks=4)  # fmt: skip
    outcome.assert_healthy()
    assert names(outcome.folder) == ["out", "train.py"]


def test_a_hook_sees_the_real_path_and_nothing_built_in_is_replaced(job):
    job("""
        import builtins, io, logging
        begin(limit=1)
        look = lambda: (builtins.open, io.open, os.stat, os.rename, shutil.rmtree, logging.Logger.makeRecord)
        before, seen = look(), []
        hook(lambda folder: seen.append((folder, look() == before, a.project_configuration.total_limit)))
        a.save_state()
        a.save_state()
        assert seen == [(f"out/checkpoints/checkpoint_{number}", True, 1) for number in range(2)], seen
        assert shutil.rmtree.__code__.co_filename == shutil.__file__
    """, ranks=1).assert_healthy()  # fmt: skip


def test_a_save_that_deletes_nothing_waits_for_no_rank_and_adds_no_collective(job):
    """Each rank in turn stays in its hook until the other one's save has returned."""
    job("""
        begin()
        count = lambda: dist.group.WORLD._get_sequence_number_for_group()
        def stay(_):
            while rank == slow and not os.path.exists(f"returned{slow}"):
                time.sleep(0.02)
        hook(stay)
        from safe_accelerate.checkpoints import saving
        saving._PEER_SECONDS = 600
        before = count()
        for slow in (0, 1):
            a.save_state(f"out/checkpoint-{slow}")
            Path(f"returned{slow}").touch()
        assert count() == before
        end()
    """).assert_healthy()


@pytest.mark.parametrize(("limit", "old"), [(1, "out/checkpoints/checkpoint_0"), (None, ".safe_accelerate-*")])
def test_the_old_copy_stays_while_another_rank_writes_and_goes_without_the_main_rank_waiting_for_it(job, limit, old):
    job(f"""
        begin({limit})
        def stay(_):
            while (rank, number) == (1, 1) and not os.path.exists("returned"):
                time.sleep(0.02)
        hook(stay)
        for number in range(2):
            step()
            a.save_state("out/latest")
        if rank == 0:
            assert list(Path().glob("{old}"))
            Path("returned").touch()
        while list(Path().glob("{old}")):
            time.sleep(0.02)
        end()
    """).assert_healthy()


FLUSHES = """
    flushed, fsync = [], os.fsync
    def note(descriptor):
        is_waited_for = threading.get_ident() == threading.main_thread().ident
        name = Path(f"/proc/self/fd/{descriptor}").resolve().name
        flushed.append((name, is_waited_for, bool(list(Path().glob(OLD)))))
        fsync(descriptor)
    os.fsync = note
"""


@pytest.mark.parametrize(("limit", "old"), [(1, "out/checkpoints/checkpoint_0"), (None, ".safe_accelerate-*/files")])
def test_the_new_files_are_flushed_before_the_only_old_copy_goes(job, limit, old):
    job(FLUSHES + f"""
    OLD = "{old}"
    begin({limit})
    a.save_state("out/latest")
    saved = a.save_state("out/latest")
    early = {{name for name, is_waited_for, has_old in flushed if is_waited_for and has_old}}
    assert early >= {{saved.name, *os.listdir(saved)}} and not list(Path().glob(OLD)), flushed
    """, ranks=1).assert_healthy()  # fmt: skip


def test_any_other_save_is_flushed_in_the_background(job):
    job(FLUSHES + """
    OLD = "none"
    begin()
    a.save_state("out/checkpoint-1")
    while not {name for name, _, _ in flushed} >= {"out", "checkpoint-1", *os.listdir("out/checkpoint-1")}:
        time.sleep(0.02)
    assert not any(is_waited_for for _, is_waited_for, _ in flushed)
    """, ranks=1).assert_healthy()  # fmt: skip


def test_no_file_is_held_open_after_a_save_on_nfs(job):
    job(FLUSHES + """
    import psutil
    OLD, root = "none", psutil.disk_partitions(all=True)[0]._replace(mountpoint=os.getcwd(), fstype="nfs4")
    psutil.disk_partitions = lambda all: [root]
    begin()
    a.save_state("out/checkpoint-1")
    time.sleep(0.5)
    assert not flushed
    """, ranks=1).assert_healthy()  # fmt: skip


def test_a_write_that_the_disk_has_lost_keeps_the_old_checkpoint(job):
    outcome = job("""
        begin(limit=1)
        a.save_state()
        def fail(_):
            raise OSError(errno.EIO, "Input/output error")
        os.fsync = fail
        a.save_state()
    """, ranks=1)  # fmt: skip
    outcome.assert_finished()
    assert "could not be flushed" in outcome.output
    assert names(outcome.folder / "out/checkpoints") == ["checkpoint_0", "checkpoint_1"]


@pytest.mark.parametrize("store", ["launcher", "rank 0"])
@pytest.mark.parametrize("victim", [0, 1])
def test_a_rank_that_is_killed_in_a_save_costs_no_checkpoint(job, victim, store):
    outcome = job(f"""
        begin(limit=1)
        a.save_state()
        hook(lambda _: rank == {victim} and (time.sleep(0.3), kill()))
        a.save_state()
        step()
    """, store=store)  # fmt: skip
    outcome.assert_stopped("rank_exited", [victim])
    assert names(outcome.folder / "out/checkpoints/checkpoint_0") == STATE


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


def test_a_collective_in_one_ranks_hook_is_still_a_mismatch(job):
    job("""
        begin()
        hook(lambda _: rank or a.gather(torch.ones(3)))  # culprit
        a.save_state("out/checkpoint-1")
        end()
    """).assert_stopped("collective_mismatch")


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
    assert "The newest complete checkpoint is out/checkpoints/checkpoint_0." in outcome.report["advice"]
    assert names(outcome.folder / "out/checkpoints/checkpoint_0") == STATE


def test_a_failed_save_that_the_script_catches_is_a_warning_and_the_next_one_works(job):
    outcome = job("""
        begin()
        if rank == 0:
            limit_files(25_000)
        for number in range(3):
            try:
                a.save_state("out/latest")  # culprit
            except RuntimeError:
                assert rank == 0
                limit_files(resource.RLIM_INFINITY if number else 25_000)
            step()
        end()
    """)
    outcome.assert_finished()
    assert (outcome.report["kind"], outcome.report["fatal"]) == ("checkpoint_fault", False)
    assert names(outcome.folder / "out") == ["latest"] and names(outcome.folder / "out/latest") == STATE
    assert not list(outcome.folder.glob(".*"))


def test_a_failed_save_leaves_what_upstream_leaves(job):
    source = """
        class Unpicklable:
            load_state_dict = None
            def state_dict(self):
                return (each for each in ())
        begin()
        a.save_state("out/latest")
        step()
        a.register_for_checkpointing(Unpicklable())
        for folder in ("out/latest", "out/new"):
            try:
                a.save_state(folder)
            except TypeError as error:
                print(error)
    """
    ours, theirs = job(source, ranks=1), job(source, ranks=1, upstream=True)
    ours.assert_healthy()
    assert ours.output == theirs.output and tree(ours.folder / "out") == tree(theirs.folder / "out")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("1 / 0", "It has changed no file."),
        ("torch.save(0, f'{folder}/large.pt'), 1 / 0", "and the next start puts them back."),
        ("open(f'{folder}/large.pt', 'w').close(), 1 / 0", "There is no old copy of large.pt"),
    ],
    ids=["nothing", "through torch", "in place"],
)
def test_the_report_of_a_failed_save_over_a_folder_says_what_is_intact(job, damage, words):
    outcome = job(f"""
        begin()
        os.makedirs("out/latest")
        torch.save(torch.ones(2**21), "out/latest/large.pt")
        a.save_state("out/latest")
        hook(lambda folder: ({damage}))
        a.save_state("out/latest")
    """, ranks=1)  # fmt: skip
    outcome.assert_stopped("checkpoint_fault")
    assert words in outcome.report["advice"]
    assert ("no old copy" in outcome.report["advice"]) == ("no old copy" in words)


def test_a_number_that_exists_raises_as_upstream_but_keeps_a_checkpoint(job):
    job("""
        begin(limit=2)
        a.save_state()
        a.save_state()
        a.project_configuration.iteration = 1
        try:
            a.save_state()
        except ValueError as error:
            assert "out/checkpoints/checkpoint_1 (1) already exists" in str(error)
        assert sorted(os.listdir("out/checkpoints")) == ["checkpoint_0", "checkpoint_1"]
    """, ranks=1).assert_healthy()  # fmt: skip


def test_a_dataset_in_the_folder_is_not_taken_for_part_of_the_checkpoint(job):
    job("""
        begin()
        os.mkdir("out")
        with open("out/train.bin", "w") as file:
            file.truncate(2 * shutil.disk_usage(".").free)
        for _ in range(2):
            a.save_state("out")
        os.remove("out/train.bin")
    """, ranks=1).assert_healthy()  # fmt: skip


REFUSALS = {
    "no links or renames": "os.link = os.replace = os.rename = refuse",
    "no cache": "os.environ['XDG_CACHE_HOME'] = '/dev/null/cache'",
    "no attributes": "os.setxattr = os.getxattr = os.listxattr = refuse",
}


@pytest.mark.parametrize("name", REFUSALS)
def test_where_our_part_cannot_be_done_the_save_is_upstreams(job, name):
    outcome = job(f"""
        def refuse(*_, **__):
            raise OSError(errno.ENOSYS, "Function not implemented")
        {REFUSALS[name]}
        begin()
        hook(lambda folder: rank or torch.save(torch.ones(2**21), f"{{folder}}/large.pt"))
        for _ in range(3):
            step()
            a.save_state("out/latest")
        a.wait_for_everyone()
        a.load_state("out/latest", map_location="cpu")
        end()
    """)
    outcome.assert_healthy()
    assert names(outcome.folder) == ["out", "train.py"] and names(outcome.folder / "out/latest") == ["large.pt", *STATE]


@pytest.mark.parametrize("setting", [{"DISABLE": "checkpoints"}, {"OBSERVE": "1"}, {"DISABLE": "hangs"}], ids=str)
def test_settings(job, setting):
    job(f"""
        begin(limit=1)
        a.save_state()
        a.wait_for_everyone()
        seen = []
        hook(lambda _: seen.append(os.path.exists("out/checkpoints/checkpoint_0")))
        a.save_state()
        assert rank or seen == [{"hangs" in setting.values()}]
        end()
    """, **setting).assert_healthy()  # fmt: skip
