"""Flight recorder entries that are hard to get from a running job, written here from torch's source."""

from safe_accelerate.diagnosis.stalls import what_differs
from safe_accelerate.watch import history


def entry(number, name, retired=False, sizes=((1,),), send=0, **more):
    return {
        "pg_id": 0, "record_id": number, "collective_seq_id": number, "p2p_seq_id": send, "is_p2p": "->" in name,
        "profiling_name": f"nccl:{name}", "retired": retired, "state": "scheduled",
        "input_sizes": sizes, "output_sizes": sizes, "input_dtypes": ["Float"] * len(sizes),
    } | more  # fmt: skip


def read(*entries):
    return history.read("nccl", list(entries))


def test_a_barrier_pairs_with_an_all_reduce_of_its_own_size_only():
    barrier, small, large = (
        read(entry(1, name, sizes=[size])).latest[0]
        for name, size in (("all_reduce_barrier", [1]), ("all_reduce", [1]), ("all_reduce", [64]))
    )
    assert what_differs([barrier, small]) is None
    assert what_differs([barrier, large]) == "elements"


def test_the_parts_of_a_coalesced_call_are_not_left_pending():
    batch = entry(0, "send 0->1", send=1), entry(0, "coalesced", retired=True, sizes=(), send=1)
    found = read(*batch, entry(1, "all_reduce", send=1))
    assert [each["profiling_name"] for each in found.unfinished] == ["nccl:all_reduce"]
    assert not found.unfinished_p2p


def test_a_send_is_not_hidden_by_a_later_operation_that_ends():
    found = read(
        entry(0, "send 0->1", send=1), entry(0, "send 0->2", True, send=2), entry(1, "all_reduce", True, send=2)
    )
    assert list(map(history.peer_of, found.unfinished_p2p)) == [1]


def test_a_call_that_is_blocked_inside_nccl_is_unfinished_though_its_state_is_completed():
    found = read(entry(1, "all_reduce"), entry(2, "all_gather", state="completed"))
    assert [each["collective_seq_id"] for each in found.unfinished] == [1, 2]


def test_what_had_finished_before_an_error_is_not_taken_for_the_failed_collective():
    found = read(*(entry(number, "broadcast", state="completed") for number in (1, 2)), entry(3, "all_reduce"))
    assert [each["collective_seq_id"] for each in found.unfinished] == [3]


def test_the_oldest_unfinished_entry_is_kept_when_the_host_has_run_far_ahead():
    found = read(*(entry(number, "all_reduce", retired=number < 100) for number in range(1, 900)))
    assert found.entered == 899
    assert 100 in [each.number for each in found.latest]


def test_the_backends_of_one_group_are_numbered_apart():
    gloo, nccl = ([entry(number, "all_reduce") for number in numbers] for numbers in ((2, 5), (1, 3, 4, 6)))
    history.number_apart(gloo, nccl)
    assert [[each["collective_seq_id"] for each in listed] for listed in (gloo, nccl)] == [[1, 2], [1, 2, 3, 4]]
