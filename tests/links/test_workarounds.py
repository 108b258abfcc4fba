"""The search for a cure, on scripted trials."""

import pytest

from safe_accelerate.links import messages, workarounds
from safe_accelerate.links.workarounds import (
    BROKEN,
    GLOO,
    REPAIRED,
    SOUND,
    UNKNOWN,
    Constraints,
    ProbeResult,
    RankResult,
)
from safe_accelerate.report.schema import Row

P2P, SHM, IB = {"NCCL_P2P_DISABLE": "1"}, {"NCCL_SHM_DISABLE": "1"}, {"NCCL_IB_DISABLE": "1"}
CUMEM = {"NCCL_CUMEM_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"}
NVLS, NVL = {"NCCL_NVLS_ENABLE": "0"}, {"NCCL_P2P_LEVEL": "NVL"}


def trial(*kinds):
    return ProbeResult({rank: RankResult(kind, kind) for rank, kind in enumerate(kinds)})


def healed_by(needed, fault="timeout"):
    return lambda env, _: trial("passed", "passed" if env == GLOO or needed.items() <= env.items() else fault)


def in_turn(*kinds):
    remaining = iter(kinds)
    return lambda *_: trial(next(remaining))


def tried(conclusion):
    return [env for env, _ in conclusion.tried]


def test_a_sound_link_is_probed_once():
    found = workarounds.find_workaround(Constraints(), healed_by({}))
    assert (found.state, found.env, tried(found)) == (SOUND, {}, [{}])


@pytest.mark.parametrize("fault", ["timeout", "error", "crash", "corrupt"])
@pytest.mark.parametrize("needed", [NVLS, NVL, P2P, CUMEM, SHM, IB, P2P | SHM, P2P | CUMEM, NVLS | CUMEM | IB, GLOO])
def test_nothing_more_than_is_needed_is_given_up(needed, fault):
    found = workarounds.find_workaround(Constraints(nvlink=True), healed_by(needed, fault))
    assert (found.state, found.env) == (REPAIRED, needed)
    assert workarounds.cost(found.env)


def test_rungs_are_tried_mildest_first_and_nvlink_ones_only_on_nvlink():
    assert tried(workarounds.find_workaround(Constraints(nvlink=True), healed_by(SHM))) == [
        {},
        NVLS,
        NVL,
        P2P,
        CUMEM,
        SHM,
        {},
    ]
    assert tried(workarounds.find_workaround(Constraints(), healed_by(SHM))) == [{}, P2P, CUMEM, SHM, {}]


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
    found = workarounds.find_workaround(Constraints(), in_turn(*kinds))
    assert (found.state, bool(found.env), len(found.tried)) == (state, state == REPAIRED, len(kinds))


def test_a_slow_link_gets_more_time_before_nccl_is_given_up():
    found = workarounds.find_workaround(
        Constraints(), lambda env, patience: trial("passed" if env == GLOO or patience > 1 else "timeout")
    )
    assert found.state == SOUND


def test_a_slow_start_costs_one_more_trial_and_no_cure():
    found = workarounds.find_workaround(
        Constraints(nvlink=True), lambda env, patience: trial("passed" if env or patience > 1 else "unconnected")
    )
    assert (found.state, tried(found)) == (SOUND, [{}, {}])


@pytest.mark.parametrize("constraints", [Constraints(), Constraints(engine="FSDP"), Constraints(several_hosts=True)])
@pytest.mark.parametrize("needed", [GLOO, IB])
def test_timeouts_while_connecting_never_stop_a_job_or_move_it_to_gloo(constraints, needed):
    found = workarounds.find_workaround(constraints, healed_by(needed, "unconnected"))
    assert (found.state, found.env) == (
        (REPAIRED, IB) if needed == IB and not constraints.several_hosts else (UNKNOWN, {})
    )


def test_a_start_that_hangs_for_good_is_cured():
    found = workarounds.find_workaround(Constraints(), healed_by(P2P, "unconnected"))
    assert (found.state, found.env) == (REPAIRED, P2P)


def test_a_variable_that_any_rank_set_is_never_overridden():
    constraints = Constraints([{}, {"NCCL_P2P_DISABLE": "0", "NCCL_CUMEM_ENABLE": "1"}])
    found = workarounds.find_workaround(constraints, healed_by(P2P))
    assert found.env == GLOO
    assert not {"NCCL_P2P_DISABLE", "NCCL_CUMEM_ENABLE"} & {name for env in tried(found) for name in env}
    assert {"NCCL_CUMEM_HOST_ENABLE": "0"} in tried(found)
    assert not constraints.allows(P2P)


def test_a_cure_that_only_some_ranks_have_is_given_to_all():
    assert workarounds.find_workaround(Constraints([P2P, {}]), healed_by(P2P)).env == P2P
    assert P2P not in tried(workarounds.find_workaround(Constraints([P2P, P2P]), healed_by(SHM)))


@pytest.mark.parametrize(
    ("constraints", "needed", "says"),
    [
        (Constraints(several_hosts=True), IB, "export NCCL_IB_DISABLE=1"),
        (Constraints(several_hosts=True), GLOO, "export SAFE_ACCELERATE_TRANSPORT=gloo"),
        (Constraints(engine="FSDP"), GLOO, "FSDP needs NCCL"),
    ],
)
def test_a_cure_that_is_not_ours_to_take_is_named(constraints, needed, says):
    found = workarounds.find_workaround(constraints, healed_by(needed))
    assert (found.state, found.env) == (BROKEN, needed)
    assert says in messages.broken(found, constraints, [Row(0, ""), Row(1, "")]).advice


def test_when_nothing_helps_the_report_says_what_was_tried_and_what_to_check():
    found = workarounds.find_workaround(Constraints(), lambda *_: trial("passed", "passed", "timeout"))
    report = messages.broken(found, Constraints(), [Row(rank, "") for rank in range(3)])
    assert report.suspects == [2] and report.retryable and not report.flaw()
    for words in (*P2P, *CUMEM, *SHM, "gloo", "ACS", "IOMMU", "driver", "shared memory"):
        assert words in report.advice


def test_a_cure_from_a_file_can_set_nothing_but_the_ladders_variables():
    assert Constraints().allows(P2P | SHM) and Constraints().allows({})
    assert not any(map(Constraints().allows, [{"LD_PRELOAD": "x"}, {"NCCL_P2P_DISABLE": "2"}, GLOO | P2P]))


def test_one_rank_out_of_memory_excuses_what_its_peers_saw():
    assert trial("error", "inconclusive", "timeout").kind == "inconclusive"
