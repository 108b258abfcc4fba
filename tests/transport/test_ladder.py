"""The search for a cure, on scripted trials."""

import pytest

from safe_accelerate.diagnosis.report import Row
from safe_accelerate.transport import findings, ladder
from safe_accelerate.transport.ladder import BROKEN, GLOO, REPAIRED, SOUND, UNKNOWN, Site
from safe_accelerate.transport.trial import Result, Trial

P2P, SHM, IB = {"NCCL_P2P_DISABLE": "1"}, {"NCCL_SHM_DISABLE": "1"}, {"NCCL_IB_DISABLE": "1"}
CUMEM = {"NCCL_CUMEM_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"}
NVLS, NVL = {"NCCL_NVLS_ENABLE": "0"}, {"NCCL_P2P_LEVEL": "NVL"}


def trial(*kinds):
    return Trial({rank: Result(kind, kind) for rank, kind in enumerate(kinds)})


def healed_by(needed, fault="timeout"):
    return lambda cure, _: trial("passed", "passed" if cure == GLOO or needed.items() <= cure.items() else fault)


def in_turn(*kinds):
    remaining = iter(kinds)
    return lambda *_: trial(next(remaining))


def tried(conclusion):
    return [cure for cure, _ in conclusion.tried]


def test_a_sound_link_is_probed_once():
    found = ladder.climb(Site(), healed_by({}))
    assert (found.state, found.cure, tried(found)) == (SOUND, {}, [{}])


@pytest.mark.parametrize("fault", ["timeout", "error", "crash", "corrupt"])
@pytest.mark.parametrize("needed", [NVLS, NVL, P2P, CUMEM, SHM, IB, P2P | SHM, P2P | CUMEM, NVLS | CUMEM | IB, GLOO])
def test_nothing_more_than_is_needed_is_given_up(needed, fault):
    found = ladder.climb(Site(nvlink=True), healed_by(needed, fault))
    assert (found.state, found.cure) == (REPAIRED, needed)
    assert ladder.cost(found.cure)


def test_rungs_are_tried_mildest_first_and_nvlink_ones_only_on_nvlink():
    assert tried(ladder.climb(Site(nvlink=True), healed_by(SHM))) == [{}, NVLS, NVL, P2P, CUMEM, SHM, {}]
    assert tried(ladder.climb(Site(), healed_by(SHM))) == [{}, P2P, CUMEM, SHM, {}]


@pytest.mark.parametrize(
    ("kinds", "state"),
    [
        (["timeout", "passed", "passed"], SOUND),  # a cold start
        (["crash", "passed", "passed"], SOUND),
        (["timeout"] * 5 + ["passed", "passed"], SOUND),
        (["timeout", "passed", "inconclusive"], UNKNOWN),
        (["inconclusive"], UNKNOWN),
        (["timeout", "inconclusive", "inconclusive"], UNKNOWN),
        (["crash"] * 6, UNKNOWN),  # on gloo too, so it is the probe that crashes
        (["timeout", "inconclusive", "passed", "timeout"], REPAIRED),
        (["corrupt", "passed"], REPAIRED),  # needs no second look
        (["corrupt", "inconclusive", "inconclusive"], BROKEN),
        (["timeout"] * 7, BROKEN),
    ],
)
def test_it_acts_only_on_proof(kinds, state):
    found = ladder.climb(Site(), in_turn(*kinds))
    assert (found.state, bool(found.cure), len(found.tried)) == (state, state == REPAIRED, len(kinds))


def test_a_slow_link_gets_more_time_before_nccl_is_given_up():
    found = ladder.climb(Site(), lambda cure, patience: trial("passed" if cure == GLOO or patience > 1 else "timeout"))
    assert found.state == SOUND


def test_a_slow_start_costs_one_more_trial_and_no_cure():
    found = ladder.climb(
        Site(nvlink=True), lambda cure, patience: trial("passed" if cure or patience > 1 else "unconnected")
    )
    assert (found.state, tried(found)) == (SOUND, [{}, {}])


@pytest.mark.parametrize("site", [Site(), Site(engine="FSDP"), Site(several_hosts=True)])
@pytest.mark.parametrize("needed", [GLOO, IB])
def test_timeouts_while_connecting_never_stop_a_job_or_move_it_to_gloo(site, needed):
    found = ladder.climb(site, healed_by(needed, "unconnected"))
    assert (found.state, found.cure) == ((REPAIRED, IB) if needed == IB and not site.several_hosts else (UNKNOWN, {}))


def test_a_start_that_hangs_for_good_is_cured():
    found = ladder.climb(Site(), healed_by(P2P, "unconnected"))
    assert (found.state, found.cure) == (REPAIRED, P2P)


def test_a_variable_that_any_rank_set_is_never_overridden():
    site = Site([{}, {"NCCL_P2P_DISABLE": "0", "NCCL_CUMEM_ENABLE": "1"}])
    found = ladder.climb(site, healed_by(P2P))
    assert found.cure == GLOO
    assert not {"NCCL_P2P_DISABLE", "NCCL_CUMEM_ENABLE"} & {name for cure in tried(found) for name in cure}
    assert {"NCCL_CUMEM_HOST_ENABLE": "0"} in tried(found)
    assert not site.allows(P2P)


def test_a_cure_that_only_some_ranks_have_is_given_to_all():
    assert ladder.climb(Site([P2P, {}]), healed_by(P2P)).cure == P2P
    assert P2P not in tried(ladder.climb(Site([P2P, P2P]), healed_by(SHM)))


@pytest.mark.parametrize(
    ("site", "needed", "says"),
    [
        (Site(several_hosts=True), IB, "export NCCL_IB_DISABLE=1"),
        (Site(several_hosts=True), GLOO, "export SAFE_ACCELERATE_TRANSPORT=gloo"),
        (Site(engine="FSDP"), GLOO, "FSDP needs NCCL"),
    ],
)
def test_a_cure_that_is_not_ours_to_take_is_named(site, needed, says):
    found = ladder.climb(site, healed_by(needed))
    assert (found.state, found.cure) == (BROKEN, needed)
    assert says in findings.broken(found, site, [Row(0, ""), Row(1, "")]).advice


def test_when_nothing_helps_the_report_says_what_was_tried_and_what_to_check():
    found = ladder.climb(Site(), lambda *_: trial("passed", "passed", "timeout"))
    report = findings.broken(found, Site(), [Row(rank, "") for rank in range(3)])
    assert report.suspects == [2] and report.retryable and not report.flaw()
    for words in (*P2P, *CUMEM, *SHM, "gloo", "ACS", "IOMMU", "driver", "shared memory"):
        assert words in report.advice


def test_a_cure_from_a_file_can_set_nothing_but_the_ladders_variables():
    assert Site().allows(P2P | SHM) and Site().allows({})
    assert not any(map(Site().allows, [{"LD_PRELOAD": "x"}, {"NCCL_P2P_DISABLE": "2"}, GLOO | P2P]))


def test_one_rank_out_of_memory_excuses_what_its_peers_saw():
    assert trial("error", "inconclusive", "timeout").kind == "inconclusive"
