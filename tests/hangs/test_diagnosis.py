"""The rules, on schedules of simulated ranks. The simulator, not the rules, says which schedules can finish."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from safe_accelerate.hangs.diagnosis.explain import explain
from safe_accelerate.hangs.diagnosis.rules import diagnose
from safe_accelerate.hangs.diagnosis.snapshot import NOT_A_BARRIER, Collective, JobSnapshot, Snapshot
from safe_accelerate.report.text import runs
from safe_accelerate.runtime.records import Blocking, Wait

LIMIT = 60
KINDS = [
    ("barrier", None, None),
    ("all_reduce", "float32", (4,)),
    ("all_reduce", "float32", (5,)),
    ("broadcast", "int64", (4,)),
]


class Simulation:
    """Each rank runs a list of (group, kind, blocking). A collective ends when all members have begun it alike."""

    def __init__(self, groups, programs):
        self.groups, self.programs = groups, programs
        self.at = [0] * len(programs)
        self.begun = [{group: [] for group in range(len(groups))} for _ in programs]

    def has_ended(self, group, number):
        versions = {tuple(self.begun[rank][group][number - 1 : number]) for rank in self.groups[group]}
        return len(versions) == 1

    def unfinished(self, rank):
        numbers = {
            g: [n for n in range(1, len(ops) + 1) if not self.has_ended(g, n)] for g, ops in self.begun[rank].items()
        }
        return {group: pending for group, pending in numbers.items() if pending}

    def blocked_on(self, rank):
        group, _, blocking = self.programs[rank][self.at[rank] - 1] if self.at[rank] else (None, None, False)
        at_the_end = self.at[rank] == len(self.programs[rank])
        pending = self.unfinished(rank)
        return group if blocking and group in pending else next(iter(pending), None) if at_the_end else None

    def runnable(self):
        return [
            r for r, program in enumerate(self.programs) if self.at[r] < len(program) and self.blocked_on(r) is None
        ]

    def advance(self, rank):
        group, kind, _ = self.programs[rank][self.at[rank]]
        self.begun[rank][group].append(kind)
        self.at[rank] += 1

    def has_left(self, rank):
        return self.at[rank] == len(self.programs[rank]) and not self.unfinished(rank)

    def scene(self, seconds, idle=()):
        snapshots = {}
        for rank, begun in enumerate(self.begun):
            blocked = self.blocked_on(rank)
            waits = [
                Wait(f"{group}/gloo", numbers[0], begun[group][numbers[0] - 1][0], runs(self.groups[group]), seconds,
                     LIMIT, LIMIT, 7200, Blocking.CERTAIN if group == blocked else Blocking.NONE)
                for group, numbers in self.unfinished(rank).items()
            ]  # fmt: skip
            snapshot = Snapshot(
                rank,
                left=self.has_left(rank),
                waits=waits,
                entered={f"{group}/gloo": len(kinds) for group, kinds in begun.items()},
                collectives={
                    f"{g}/gloo": [Collective(n, *k) for n, k in enumerate(kinds, 1)] for g, kinds in begun.items()
                },
                free=blocked is None,
                all_blocked=blocked is not None,
                idle=seconds if blocked is not None or rank in idle else 0,
            )
            snapshots[rank] = Snapshot.decode(snapshot.encode())
        return JobSnapshot(len(snapshots), snapshots)


@st.composite
def healthy_jobs(draw, blocking=None, subgroups=2):
    """One global order of collectives, of which each rank sees its own part, can always finish."""
    size = draw(st.integers(3, 6))
    subgroup = st.lists(st.integers(0, size - 1), min_size=2, unique=True).map(sorted)
    groups = [list(range(size)), *draw(st.lists(subgroup, max_size=subgroups))]
    order = draw(st.lists(st.tuples(st.integers(0, len(groups) - 1), st.sampled_from(KINDS)), min_size=1, max_size=8))
    programs = [
        [(group, kind, blocking or draw(st.booleans())) for group, kind in order if rank in groups[group]]
        for rank in range(size)
    ]
    return groups, programs


def play(simulation, random):
    """Yields at every state on one random path."""
    while ranks := simulation.runnable():
        simulation.advance(random.choice(ranks))
        yield


@settings(max_examples=150)
@given(healthy_jobs(), st.randoms(use_true_random=False))
def test_a_schedule_that_can_finish_is_never_stopped(job, random):
    simulation = Simulation(*job)
    for _ in play(simulation, random):
        assert diagnose(simulation.scene(seconds=LIMIT * 10)) is None
    assert all(map(simulation.has_left, range(len(job[1]))))


@settings(max_examples=300)
@given(healthy_jobs(), st.data(), st.randoms(use_true_random=False))
def test_a_changed_schedule_is_stopped_on_proof_if_and_only_if_it_cannot_finish(job, data, random):
    groups, programs = job
    rank = data.draw(st.sampled_from([rank for rank, program in enumerate(programs) if program]))
    shuffled = data.draw(st.permutations(programs[rank]))
    programs[rank] = shuffled[: data.draw(st.integers(len(shuffled) - 1, len(shuffled)))]
    simulation = Simulation(groups, programs)
    stopped_early = [diagnose(simulation.scene(seconds=2)) for _ in play(simulation, random)]
    scene = simulation.scene(seconds=2)
    if all(map(simulation.has_left, range(len(programs)))):
        assert not any(stopped_early)
    else:
        finding = diagnose(scene)
        assert finding.kind in ("collective_mismatch", "rank_exited")
        assert explain(scene, finding).advice


@given(healthy_jobs(blocking=True, subgroups=0), st.data(), st.randoms(use_true_random=False))
def test_the_rank_at_fault_is_the_suspect(job, data, random):
    groups, programs = job
    rank, step = data.draw(st.integers(0, len(programs) - 1)), data.draw(st.integers(0, len(programs[0]) - 1))
    kind = data.draw(st.sampled_from(["collective_mismatch", "rank_exited", "rank_late", "rank_frozen"]))
    if kind == "collective_mismatch":
        programs[rank][step] = (0, data.draw(st.sampled_from([k for k in KINDS if k != programs[rank][step][1]])), True)
    elif kind == "rank_exited":
        del programs[rank][step:]
    simulation = Simulation(groups, programs)
    stalls = kind in ("rank_late", "rank_frozen")
    while ranks := [
        each for each in simulation.runnable() if not (stalls and each == rank and simulation.at[each] == step)
    ]:
        simulation.advance(random.choice(ranks))

    def after(seconds):
        scene = simulation.scene(seconds, idle=[rank])
        if kind == "rank_frozen":
            scene.silent[rank], scene.last_seen[rank] = seconds, scene.live.pop(rank)
        return diagnose(scene)

    finding = after(LIMIT if stalls else 2)
    assert (finding.kind, finding.suspects) == (kind, [rank])
    assert not stalls or after(LIMIT - 1) is None


def test_a_report_on_a_thousand_ranks_fits_a_screen():
    programs = [[(0, KINDS[rank % 97 == 0], True)] for rank in range(1024)]
    simulation = Simulation([range(1024)], programs)
    simulation.has_ended = lambda group, number: False
    for rank in range(1024):
        simulation.advance(rank)
    scene = simulation.scene(2)
    report = explain(scene, diagnose(scene))
    assert report.suspects == list(range(0, 1024, 97))
    assert len(str(report).splitlines()) < 12
    assert max(map(len, str(report).splitlines())) <= 120


@pytest.mark.parametrize(
    ("versions", "suspects"),
    [
        ([("all_reduce", None, (4,))] * 2 + [("all_reduce", None, (5,))] + [("all_reduce", None, None)] * 3, [2]),
        ([("barrier", None, None), (NOT_A_BARRIER, None, None), ("all_reduce", None, None)], [0]),
        ([("broadcast", None, None), (NOT_A_BARRIER, None, None)] + [("all_reduce", None, None)] * 2, [0]),
    ],
)
def test_a_rank_that_says_less_about_its_collective_is_no_suspect(versions, suspects):
    everyone = [(0, len(versions) - 1)]
    snapshots = {
        rank: Snapshot(
            rank,
            waits=[Wait("0/gloo", 1, version[0], everyone, 2, LIMIT, LIMIT, 7200)],
            collectives={"0/gloo": [Collective(1, *version)]},
        )
        for rank, version in enumerate(versions)
    }
    assert diagnose(JobSnapshot(len(versions), snapshots)).suspects == suspects


@pytest.mark.parametrize(("signalled", "says"), [([1], "rank 1 was"), ([1, 2], "ranks 1-2 were")])
def test_only_the_ranks_that_got_a_signal_are_said_to_be_interrupted(signalled, says):
    (simulation := Simulation([[0, 1, 2]], [[(0, KINDS[0], True)], [], []])).advance(0)
    scene = simulation.scene(seconds=LIMIT)
    for rank in signalled:
        scene.live[rank].signal = "SIGINT"
    report = explain(scene, diagnose(scene))
    assert report.suspects == [1, 2] and report.summary.startswith(f"{says} interrupted"), report.summary
