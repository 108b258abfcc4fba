"""The walker of nested values."""

from dataclasses import dataclass, field

import torch

from safe_accelerate.tensors import nested


@dataclass
class Node:
    value: torch.Tensor
    neighbours: list = field(default_factory=list)


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


def test_containers_that_hold_each_other_are_entered_once():
    nodes = [Node(torch.ones(1)) for _ in range(30)]
    for node in nodes:
        node.neighbours += nodes
    assert len(nested.tensors_in(nodes)) == 30


def test_leaves_come_as_often_as_accelerate_would_send_them():
    shared = [1, Node(2)]
    assert nested.leaves({"a": shared, "b": (shared, 3)}) == [*shared, *shared, 3]


def test_a_container_that_is_shared_stays_so():
    value = [1]
    for _ in range(60):
        value = [value, value]
    first, second = nested.substitute(value, lambda leaf: leaf + 1, nested.rebuilt)
    assert first is second and first is not value[0]


def test_operands_are_rebuilt_without_their_own_constructor():
    assert nested.substitute(Pair(1, 2), lambda leaf: -leaf) == (-1, -2)
