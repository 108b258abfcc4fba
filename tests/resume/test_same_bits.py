"""A resumed job takes the samples, and ends with the bits, of one that never stopped."""

import shutil
import tarfile
from pathlib import Path

import accelerate
import pytest
from harness import Forker, needs, programs
from harness.resumes import resume

pytestmark = pytest.mark.skipif(accelerate.__version__ < "1", reason="its checkpoints and loaders differ")
STATEFUL = {"marks": needs("torchdata")}
# An epoch has four batches unless `samples` is given. Upstream alone ends each of these with other bits.
JOBS = [
    pytest.param({"stops": [6, 9]}, id="skip_first_batches, twice"),
    pytest.param({"stops": [2], "ranks": 1, "seed": None, "noise": "tnp"}, id="one rank with no seed, augmented"),
    pytest.param({"stops": [5], "goes_on": "continue", "noise": "tp"}, id="continue, augmented"),
    pytest.param({"stops": [9], "goes_on": "replay", "ranks": 1}, id="continue from the first epoch on"),
    pytest.param({"stops": [4, 8], "is_seedable": True}, id="between epochs, seedable"),
    pytest.param({"stops": [3, 4], "samples": 20, "workers": 2, "noise": "tn"}, id="augmented in workers"),
    pytest.param({"stops": [3], "workers": 1, "is_persistent": True, "ranks": 1, "evaluates": True}, id="persistent"),
    pytest.param({"stops": [4], "accumulation": 2, "samples": 12, "has_extra_sample": True}, id="accumulation"),
    pytest.param({"stops": [1, 6], "ranks": 3, "width": 200}, id="three ranks"),
    pytest.param({"stops": [4], "ranks": 3, "width": 200, "accumulation": 2, "is_compiled": True}, id="compiled"),
    pytest.param({"stops": [6], "saves": "before", "noise": "t"}, id="saved before the step"),
    pytest.param({"stops": [6], "saves": "break", "workers": 1, "noise": "t"}, id="saved after a break"),
    pytest.param({"stops": [6], "has_generator": True, "evaluates": True}, id="a generator that evaluation shares"),
    pytest.param({"stops": [6], "loader": "plain", "goes_on": "continue"}, id="a loader that is not prepared"),
    pytest.param({"stops": [4], "loader": "plain", "ranks": 1, "has_generator": True}, id="the same, at its end"),
    pytest.param({"stops": [6], "loader": "dispatched", "noise": "t"}, id="dispatched"),
    pytest.param({"stops": [6], "loader": "stream", "noise": "p"}, id="a stream"),
    pytest.param({"stops": [6, 8], "goes_on": "stateful", "evaluates": True}, id="stateful", **STATEFUL),
    pytest.param({"stops": [5], "goes_on": "stateful", "workers": 2, "noise": "t"}, id="stateful workers", **STATEFUL),
]


@pytest.mark.parametrize("job", JOBS)
def test_a_loop(forker, tmp_path, job):
    result = resume(forker, tmp_path / "job", **job)
    assert result.has_same_samples and result.has_same_bits, result.said
    assert result.said.count("restored the") >= 1 and not result.reports


@pytest.mark.parametrize("job", [{}, {"workers": 1}, {"loader": "plain"}], ids=["prepared", "workers", "plain"])
def test_a_long_skip_by_continue(forker, tmp_path, job):
    """The replay pauses in the middle of so many batches. They are accumulated, which makes them quick."""
    job = job | {"goes_on": "continue", "noise": "t", "samples": 1600, "batch": 1, "accumulation": 100, "last": 16}
    result = resume(forker, tmp_path / "job", [15], 1, **job)
    assert result.has_same_samples and result.has_same_bits and not result.reports, result.said


@pytest.mark.upstream
@pytest.mark.parametrize("job", JOBS)
def test_upstream_ends_with_other_bits(forker, tmp_path, job):
    assert not resume(forker, tmp_path / "job", upstream=True, **job).has_same_bits


def test_a_checkpoint_that_was_copied_and_that_upstream_loads_too(forker, tmp_path):
    def copy(folder):
        shutil.copytree(folder / "checkpoint-6", folder / "copy", copy_function=shutil.copyfile)
        shutil.rmtree(folder / "checkpoint-6")
        (folder / "copy").rename(folder / "checkpoint-6")

    result = resume(forker, tmp_path / "ours", [6], between=copy)
    assert result.has_same_bits and result.said.count("restored the order of the samples") == 1
    without_us = resume(forker, tmp_path / "theirs", [6], changed={"is_upstream": True})
    assert not without_us.has_same_samples and len(without_us.seen[1][0]) == 8


def test_the_record_of_the_first_version_that_wrote_one(forker, tmp_path):
    def replace(folder):
        shutil.rmtree(folder / "checkpoint-6")
        with tarfile.open(Path(__file__).parents[1] / "stored/resume-0.5.0.tar.gz") as archive:
            archive.extractall(folder, filter="data")

    assert resume(forker, tmp_path / "job", [6], between=replace, noise="t").has_same_samples


@pytest.mark.parametrize(
    "job",
    [
        {"stops": [4], "ranks": 1},
        {"stops": [2], "dropout": 0.0},
        {"stops": [6], "dropout": 0.0, "is_seedable": True, "sets_epoch": True, "workers": 1},
        {"stops": [6], "dropout": 0.0, "shuffles": False, "goes_on": "continue"},
    ],
    ids=["between epochs on one rank", "in the first epoch", "a script that sets the epoch", "no shuffle"],
)
def test_a_resume_that_upstream_gets_right_keeps_its_bits_and_is_quiet(forker, tmp_path, job):
    assert resume(forker, tmp_path / "upstream", upstream=True, **job).has_same_bits
    result = resume(forker, tmp_path / "ours", **job)
    assert result.has_same_bits and not result.said


def samples_by_step(seen):
    return [sorted(each for batch in batches for each in batch) for batches in zip(*seen, strict=True)]


@pytest.mark.parametrize(("before", "after"), [(2, 1), (1, 2)])
def test_the_same_global_batch_on_other_ranks_takes_the_same_samples(forker, tmp_path, before, after):
    changed = {"count": after, "batch": 4 // after, "samples": 16 // after}
    result = resume(
        forker, tmp_path / "job", [6], before, changed=changed, last=8, batch=4 // before, samples=16 // before
    )
    assert samples_by_step(result.seen[1]) == samples_by_step(result.seen[0])[6:] and not result.reports


def test_workers_that_are_no_longer_persistent_or_are_gone(forker, tmp_path):
    job = {"workers": 1, "is_persistent": True, "noise": "t", "has_generator": True, "ranks": 1}
    for name, changed in {"plain": {"is_persistent": False}, "none": {"is_persistent": False, "workers": 0}}.items():
        result = resume(forker, tmp_path / name, [6], changed=changed, **job)
        assert result.seen[1][0][:2] == result.seen[0][0][6:8] and not result.reports


def test_a_save_on_the_main_rank_alone_restores_the_order_on_all(forker, tmp_path):
    result = resume(forker, tmp_path / "job", [6], saves="main", dropout=0.0, is_seedable=True)
    assert result.has_same_bits, result.said


@pytest.mark.parametrize("job", [{}, {"ranks": 1, "workers": 1}, {"has_extra_sample": True, "seed": None}])
def test_an_epoch_that_is_begun_again_takes_the_unseen_samples_first(forker, tmp_path, job):
    """Each of three attempts takes 20 of an epoch's 60 batches. Each has taken a few before it shows its intent."""
    result = resume(forker, tmp_path / "job", [20, 40], last=60, samples=120, goes_on="again", **job)
    steps = [samples_by_step(result.seen[0])[:20], *map(samples_by_step, result.seen[1:])]
    covered = {sample for attempt in steps for step in attempt for sample in step}
    assert len(covered) >= (60 - 2 * (2 + 2 * job.get("workers", 0))) * 2 * job.get("ranks", 2)
    assert result.said.count("that it had taken come last") == 2 and not result.reports


@pytest.mark.parametrize("has_extra_sample", [False, True])
def test_an_epoch_that_is_begun_again_keeps_its_samples_and_its_last_batch(forker, tmp_path, has_extra_sample):
    batches = 10 + has_extra_sample
    job = {"samples": 20, "goes_on": "again", "has_extra_sample": has_extra_sample}
    twin, again = resume(forker, tmp_path / "job", [6], 1, last=6 + batches, **job).seen
    assert sorted(again[0]) == sorted(twin[0][:batches]) and again[0][2] == twin[0][6]
    assert len(again[0][-1]) == 2 - has_extra_sample


def test_attempts_that_are_shorter_than_an_epoch_come_to_a_new_shuffle(forker, tmp_path):
    result = resume(forker, tmp_path / "job", [6, 13], last=16, samples=20, goes_on="again", is_seedable=True)
    assert result.seen[1][0][0] == result.seen[0][0][0] and result.seen[2][0] == result.seen[0][0][10:13]


@needs("transformers")
class TestTrainer:
    @pytest.fixture(scope="class")
    @classmethod
    def forker(cls):
        return Forker(programs.WITH_LIBRARIES)

    @pytest.mark.parametrize(
        "job",
        [
            {"stops": [3], "noise": "tnp", "accumulation": 2, "samples": 20, "ranks": 1},
            {"stops": [6], "noise": "t", "workers": 1, "ranks": 3, "width": 200},
        ],
    )
    def test_augmentation(self, forker, tmp_path, job):
        result = resume(forker, tmp_path / "job", goes_on="trainer", **job)
        assert result.has_same_bits and "restored the random numbers" in result.said

    def test_what_trainer_gets_right_is_quiet(self, forker, tmp_path):
        result = resume(forker, tmp_path / "job", [6], goes_on="trainer")
        assert result.has_same_bits and not result.said

    def test_a_stream_that_is_resumed_in_its_second_pass(self, forker, tmp_path):
        result = resume(forker, tmp_path / "job", [6], 1, goes_on="trainer", loader="stream")
        (report,) = result.reports
        assert "skips 6 batches of a stream that has only 4, so the next pass repeats 4 samples" in report["summary"]
