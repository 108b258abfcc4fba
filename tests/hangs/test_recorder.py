"""Flight recorder entries that are hard to get from a running job, written here from torch's source."""

from types import SimpleNamespace

import torch

from safe_accelerate.compat.recorder_entry import Entry
from safe_accelerate.hangs import dumps
from safe_accelerate.hangs.diagnosis.wait_graph import what_differs


def entry(number, name, retired=False, sizes=((1,),), send=0, **more):
    return Entry.parse({
        "pg_id": 0, "record_id": number, "collective_seq_id": number, "p2p_seq_id": send, "is_p2p": "->" in name,
        "profiling_name": f"nccl:{name}", "retired": retired, "state": "scheduled", "time_created_ns": 0,
        "input_sizes": sizes, "output_sizes": sizes, "input_dtypes": ["Float"] * len(sizes),
    } | more)  # fmt: skip


def read(*entries):
    return dumps.read_history("nccl", list(entries))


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
    assert [each.title for each in found.unfinished] == ["all_reduce"]
    assert not found.unfinished_p2p


def test_a_send_is_not_hidden_by_a_later_operation_that_ends():
    found = read(
        entry(0, "send 0->1", send=1), entry(0, "send 0->2", True, send=2), entry(1, "all_reduce", True, send=2)
    )
    assert [each.peer for each in found.unfinished_p2p] == [1]


def test_a_call_that_is_blocked_inside_nccl_is_unfinished_though_its_state_is_completed():
    found = read(entry(1, "all_reduce"), entry(2, "all_gather", state="completed"))
    assert [each.number for each in found.unfinished] == [1, 2]


def test_what_had_finished_before_an_error_is_not_taken_for_the_failed_collective():
    found = read(*(entry(number, "broadcast", state="completed") for number in (1, 2)), entry(3, "all_reduce"))
    assert [each.number for each in found.unfinished] == [3]


def test_the_oldest_unfinished_entry_is_kept_when_the_host_has_run_far_ahead():
    found = read(*(entry(number, "all_reduce", retired=number < 100) for number in range(1, 900)))
    assert found.entered == 899
    assert 100 in [each.number for each in found.latest]


def test_the_backends_of_one_group_are_numbered_apart():
    gloo, nccl = ([entry(number, "all_reduce") for number in numbers] for numbers in ((2, 5), (1, 3, 4, 6)))
    dumps.number_by_backend(gloo, nccl)
    assert [[each.number for each in listed] for listed in (gloo, nccl)] == [[1, 2], [1, 2, 3, 4]]


def test_on_rocm_the_status_is_not_read_while_the_job_makes_progress(monkeypatch):
    asked, channel = [], SimpleNamespace(recorded=True, recorder="nccl", number=lambda: 5)
    monkeypatch.setattr(torch.version, "hip", "6.0")
    monkeypatch.setattr(dumps.flight_recorder, "status", lambda name: asked.append(name) or {})
    reader = dumps.Dumps(SimpleNamespace(channels={"0/nccl": channel}))
    reader.read_statuses(is_quiet=False)
    assert reader.missed_channels() == asked == []
    reader.read_statuses(is_quiet=True)
    assert reader.missed_channels() == [channel]
