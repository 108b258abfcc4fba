"""A rank's RNG states at one moment, as bytes: cheap to take on every step, and safe to read from the store."""

import ctypes
import random
import struct
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from ..compat import checkpoint_files
from ..runtime import state

SLOT_BYTES = 2**14
_HEADER = struct.Struct("=IIqq")  # the checksum, the length, the steps and the safe points since the last of them
_PYTHON = struct.Struct("=625I?d")  # its words, and whether a normal variate is kept, and which
_NUMPY = struct.Struct("=2496sIId")
_MT_WORDS = ctypes.c_char * 2500  # 624, and a position
_TORCH = struct.Struct("=iI")  # the GPU's index, and the length of the CPU's state
_WORDS = 624  # of a Mersenne Twister
_CPU = torch.device("cpu")
_get_bit_generator = getattr(np.random, "get_bit_generator", lambda: None)  # since NumPy 1.24


class _Latest:
    """Caches Python's and NumPy's RNG states as bytes. Packing them is slow, and most steps do not change them."""

    def __init__(self) -> None:
        self._python: tuple[object, bytes] = None, b""
        self._numpy: tuple[object, bytes] = None, b""
        self._generator: object = None  # NumPy's, which owns `_words`
        self._words: Any = None

    def pythons(self) -> bytes:
        if (found := random.getstate()) != self._python[0]:
            _, words, variate = found
            self._python = found, _PYTHON.pack(*words, variate is not None, variate or 0.0)
        return self._python[1]

    def numpys(self) -> bytes:
        generator: Any = _get_bit_generator()
        if generator is not self._generator:
            if type(generator) is not np.random.MT19937:
                return bytes(_NUMPY.size)
            self._generator, self._words = generator, _MT_WORDS.from_address(generator.ctypes.state_address)
        if (words := self._words and self._words.raw) is None or words != self._numpy[0]:
            found: Any = np.random.get_state()
            # A normal variate that is kept can be used up with no change to the words.
            self._numpy = None if found[3] else words, _NUMPY.pack(found[1].tobytes(), *found[2:])
        return self._numpy[1]


def take(device: torch.device = _CPU) -> bytes:
    """Returns the states of Python's, NumPy's and torch's global generators, and that of `device` if it is a GPU."""
    latest = state.current[_Latest]
    cpu, is_on_gpu = torch.default_generator.get_state().numpy().tobytes(), device.type == "cuda"
    index = (torch.cuda.current_device() if device.index is None else device.index) if is_on_gpu else -1
    gpu = torch.cuda.get_rng_state(index).numpy().tobytes() if is_on_gpu else b""
    return b"".join((latest.pythons(), latest.numpys(), _TORCH.pack(index, len(cpu)), cpu, gpu))


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _unpack(data: bytes) -> tuple[dict[str, Any], int]:
    """Returns each generator's state in the form that it takes, or None if it has none here, and the GPU's index."""
    *words, has_variate, variate = _PYTHON.unpack_from(data)
    keys, *rest = _NUMPY.unpack_from(data, _PYTHON.size)
    index, length = _TORCH.unpack_from(data, at := _PYTHON.size + _NUMPY.size)
    torchs = as_tensor(data[at + _TORCH.size :])
    states = {
        "python": (random.Random.VERSION, tuple(words), variate if has_variate else None),
        "numpy": ("MT19937", np.frombuffer(keys, np.uint32).copy(), *rest) if any(keys) else None,
        "cpu": torchs[:length].clone(),
        "cuda": torchs[length:].clone() if index >= 0 else None,
    }
    return states, index


def put(data: bytes) -> None:
    """Sets the global generators to the states that `take` has returned."""
    states, index = _unpack(data)
    random.setstate(states["python"])
    if states["numpy"] and type(_get_bit_generator() or np.random.MT19937(0)) is np.random.MT19937:
        np.random.set_state(states["numpy"])
    torch.default_generator.set_state(states["cpu"])
    if index >= 0:
        torch.cuda.set_rng_state(states["cuda"], index)


def torchs_part(data: bytes) -> torch.Tensor:
    """Returns the state of torch's CPU generator."""
    return cast(torch.Tensor, _unpack(data)[0]["cpu"])


def is_seeded_anew(*known: bytes) -> bool:
    """Returns whether Python's, NumPy's or torch's generator has been given a seed that none of these states has."""
    now, others = _unpack(take())[0], [_unpack(each)[0] for each in known]
    if torch.initial_seed() not in [torch.Generator().set_state(each["cpu"]).initial_seed() for each in others]:
        return True
    # The first two do not keep their seed, but have used none of their words after one.
    if now["python"][1][-1] == _WORDS and all(now["python"] != each["python"] for each in others):
        return True
    is_unused = now["numpy"] and now["numpy"][2] == _WORDS
    return bool(is_unused) and not any(it["numpy"] and np.array_equal(now["numpy"][1], it["numpy"][1]) for it in others)


class States(NamedTuple):
    """The RNG states of Python, NumPy, torch's CPU generator and this rank's GPU, packed into `data`."""

    steps: int
    points: int  # 0 for the moment at which the optimizer step ended
    data: bytes

    @classmethod
    def take(cls, steps: int, points: int, device: torch.device) -> "States":
        """Returns the current states, labelled with the position that `steps` and `points` give."""
        return cls(steps, points, take(device))

    def as_slot(self) -> bytes:
        """Returns the states behind a header with a checksum, in the form that `read_slots` parses."""
        return _HEADER.pack(zlib.crc32(self.data), len(self.data), self.steps, self.points) + self.data

    def put_into(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Returns a copy of the RNG dictionary that accelerate or Trainer is about to save, with these states in it."""
        ours, index = _unpack(self.data)
        found = dict(saved)
        for key in saved.keys() & checkpoint_files.RNG_KEYS.keys():
            if (value := ours[name := checkpoint_files.RNG_KEYS[key]]) is not None:
                if name == "cuda" and isinstance(saved[key], list):  # one for each GPU of the host
                    value = [value if number == index else each for number, each in enumerate(saved[key])]
                found[key] = value
        return found


def read_slots(data: bytes) -> Iterator[States]:
    """Yields the states in `data` whose checksum is valid. A rank may have died while writing a slot."""
    for start in range(0, len(data) - _HEADER.size, SLOT_BYTES):
        checksum, length, steps, points = _HEADER.unpack_from(data, start)
        if length and zlib.crc32(body := data[start + _HEADER.size :][:length]) == checksum:
            yield States(steps, points, body)
