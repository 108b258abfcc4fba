"""NCCL's entries, written here from its source: no test without a GPU sees real ones."""

from safe_accelerate.diagnosis.stalls import what_differs
from safe_accelerate.watch.recorder import read_history


def entry(number, name, retired=False, sizes=((1,),), p2p=False):
    return {
        "pg_id": 0, "record_id": number, "collective_seq_id": number, "profiling_name": f"nccl:{name}", "is_p2p": p2p,
        "retired": retired, "state": "scheduled", "input_sizes": sizes, "input_dtypes": ["Float"] * len(sizes),
    }  # fmt: skip


def read(entries, begun="9", ended="0"):
    return read_history("nccl", entries, {"0": {"last_enqueued_collective": begun, "last_completed_collective": ended}})


def test_a_barrier_pairs_with_an_all_reduce_of_its_own_size_only():
    barrier, small, large = (
        read([entry(1, name, sizes=[size])]).latest[0]
        for name, size in (("all_reduce_barrier", [1]), ("all_reduce", [1]), ("all_reduce", [64]))
    )
    assert what_differs([barrier, small]) is None
    assert what_differs([barrier, large]) == "elements"


def test_the_parts_of_a_coalesced_call_are_not_left_pending():
    entries = [entry(1, "send 0->1", p2p=True), entry(1, "coalesced", retired=True, sizes=()), entry(2, "all_reduce")]
    assert [each["profiling_name"] for each in read(entries).unfinished] == ["nccl:all_reduce"]
    assert not read(entries[:1], begun="1", ended="1").unfinished


def test_the_oldest_unfinished_entry_is_kept_when_the_host_has_run_far_ahead():
    history = read([entry(number, "all_reduce", retired=number < 100) for number in range(1, 900)])
    assert history.entered == 899
    assert 100 in [each.number for each in history.latest]
