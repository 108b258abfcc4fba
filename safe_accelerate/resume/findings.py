"""Compares a resumed epoch's position with the saved one, and builds the warnings and the notice about the resume."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from ..tensors import rng
from .choice import Choice, Load
from .record import SavedLoader
from .recorder import FIRST_VALUES, Recorder

_KEEP_THE_BATCH = "Keep the product of the ranks, the batch size and the gradient accumulation at {:,}."
_OTHER_SAMPLES = "The skipped batches are not those that were trained on, so this epoch repeats some and misses others."
_SAMPLERS_STATE = (
    "Have the sampler shuffle by a seed and the epoch that its set_epoch is given, or with a torch.Generator that is "
    "its attribute `generator`."
)
_NO_RECORD = (
    "That checkpoint does not record the shuffle. Those that this job saves do, and are resumed in the right order."
)
_SHORTEST_STREAM = 3  # batches; a script that took fewer may only have been inspecting them

LOADED_TOO_EARLY = (
    "load_state restores only what has been prepared by then.\n"
    "Call accelerator.prepare on the model, the optimizer and the scheduler first, and load_state after it."
)


class Finding(NamedTuple):
    summary: str
    advice: str


@dataclass
class FirstEpoch:
    """A loader's latest epoch between a load and the first step, with the decision on whether to replay that epoch."""

    recorder: Recorder
    choice: Choice

    @property
    def saved(self) -> SavedLoader | None:
        return self.choice.saved

    @property
    def earliest(self) -> int:
        """The lowest possible number of the first batch to be trained on. Some loops take several batches per step."""
        return self.recorder.first_batch or max(self.recorder.given - (self.saved.lead if self.saved else 1), 0)

    @property
    def has_begun_again(self) -> bool:
        """Whether the script is about to train on a batch that it had trained on before the save."""
        saved = self.saved
        return (
            saved is not None and self.recorder.given - 1 < saved.reached - (saved.lead - 1) - saved.is_last_untrained
        )

    @property
    def has_other_indices(self) -> bool:
        """Whether the sampler is known to have given other indices than before the save."""
        now, before = self.recorder.digests, self.saved.digests if self.saved else {}
        return any(now[number] != before[number] for number in now.keys() & before if number != FIRST_VALUES)

    @property
    def has_same_first_batch(self) -> bool | None:
        """Whether the epoch's first batch has the same values as before the save, or None if that is not known."""
        now, before = self.recorder.digests.get(FIRST_VALUES), self.saved and self.saved.digests.get(FIRST_VALUES)
        return now == before if now and before else None

    @property
    def can_be_reordered(self) -> bool:
        """Whether the loader uses indices and repeats the recorded order, so that unseen batches can go first.

        It is False if the first batch has changed and loading draws no random numbers that would explain the change.
        The dataset may then have restored its own position.
        """
        if not (saved := self.saved) or self.recorder.is_stream or self.has_other_indices or saved.sampler_draws:
            return False
        return self.has_same_first_batch is not False or saved.fetches_draw or saved.workers_draw


def _count(batches: int, samples_per_batch: int | None) -> str:
    return f"{batches * samples_per_batch:,} samples" if samples_per_batch else f"{batches:,} batches"


def about(first: FirstEpoch, folder: Path) -> Finding | None:
    """Returns what is wrong with the samples that this epoch is about to train on, or None."""
    saved, recorder, skipped = first.saved, first.recorder, first.earliest
    reshuffled = f"the loader is shuffled differently than when {folder} was saved"
    if saved is None:
        is_wrong = first.choice.is_shuffle_lost and recorder.first_batch
        return Finding(reshuffled, f"{_OTHER_SAMPLES}\n{_NO_RECORD}") if is_wrong else None
    if first.choice.samples_per_step:
        return _about_another_batch(first, saved, folder, *first.choice.samples_per_step) if skipped else None
    if skipped and first.has_other_indices:
        return Finding(reshuffled, f"{_OTHER_SAMPLES}\n{_SAMPLERS_STATE}")
    if not first.choice.replay:
        return None
    size = recorder.setup.samples
    if skipped > saved.reached:
        summary = (
            f"the script skips {skipped:,} batches, but had read only {saved.reached:,} in this epoch when {folder} "
            f"was saved, so it skips {_count(skipped - saved.reached, size)} too many"
        )
        return Finding(summary, f"This epoch misses those samples.\nSkip {saved.reached:,} batches.")
    is_same_stream = recorder.is_stream and first.has_same_first_batch
    if first.has_begun_again and is_same_stream and saved.reached >= _SHORTEST_STREAM:
        summary = (
            f"the stream begins again, and repeats the {_count(saved.reached, size)} from before {folder} was saved"
        )
        advice = (
            "A stream cannot be put in another order.\n"
            f"Read it through accelerator.skip_first_batches(loader, {saved.reached}) after the load."
        )
        return Finding(summary, advice)
    return None


def _about_another_batch(first: FirstEpoch, saved: SavedLoader, folder: Path, before: int, now: int) -> Finding | None:
    """Returns the harm, if any, from changing the number of samples per step from `before` to `now`."""
    size = first.recorder.setup.samples or 1
    surplus = first.earliest * size - saved.reached * (saved.setup.samples or 1)
    change = f"a step took {before:,} samples when {folder} was saved, and now takes {now:,}"
    if abs(surplus) >= size:
        harm = f"passes over {surplus:,}" if surplus > 0 else f"repeats {-surplus:,}"
        why = "The batches to skip are counted from the saved step."
        return Finding(f"{change}, so the job {harm} samples", f"{why}\n{_KEEP_THE_BATCH.format(before)}")
    if _is_shuffled_differently(first.recorder, saved):
        return Finding(
            f"{change}, so its shuffle was not restored", f"{_OTHER_SAMPLES}\n{_KEEP_THE_BATCH.format(before)}"
        )
    return None


def _is_shuffled_differently(recorder: Recorder, saved: SavedLoader) -> bool:
    now, before = recorder.shuffle, saved.shuffle
    if not (now and before and recorder.takes_each_sample_once):
        return False
    if saved.sampler_seed is not None:
        return (recorder.sampler_seed or 0) + recorder.number != saved.sampler_seed + saved.epoch
    return now.generators != before.generators or (saved.is_shuffled_by_rng and now.rng != before.rng)


def about_a_long_skip(recorder: Recorder) -> Finding | None:
    """Returns a finding if a skip ran past the end of a stream, so that the next pass repeats batches.

    Returns None if the skip covered a whole number of passes.
    """
    length = -(-recorder.fetched // recorder.fetches_per_batch)
    if not length or not (left := recorder.skipped_batches % length):
        return None
    summary = (
        f"the resume skips {recorder.skipped_batches:,} batches of a stream that has only {length:,}, so the next pass "
        f"repeats {_count(left, recorder.setup.samples)}"
    )
    advice = (
        "The batches to skip are counted as if the stream were read only once.\n"
        "Give the dataset a __len__, or have one pass over it last for the whole job."
    )
    return Finding(summary, advice)


def _limits_of(first: FirstEpoch) -> list[str]:
    """Returns at most one sentence on a harmless way in which a replayed epoch differs from an uninterrupted one."""
    saved, recorder, replay = first.saved, first.recorder, first.choice.replay
    if not (saved and replay):
        return []
    draws, is_inside = saved.workers_draw or saved.fetches_draw, bool(saved.given) and not first.has_begun_again
    is_stream_fetched_again = bool(recorder.skipped_batches)
    found = {
        "Persistent workers draw other random numbers from here on; persistent_workers=False avoids that.": (
            saved.workers_draw and recorder.is_persistent
        ),
        "A stream may have another order in later epochs, since its persistent workers have started anew.": (
            recorder.is_stream and recorder.is_persistent and recorder.depends_on_the_epoch
        ),
        "The random numbers that the loader draws for its next batches are new ones.": (
            draws and is_inside and (saved.has_lost_draws or not replay.is_own)
        ),
        "The loader has another number of workers, which draw other random numbers.": (
            draws and saved.setup.workers != recorder.setup.workers
        ),
        "The stream draws other random numbers than it would have; skip_first_batches avoids that.": (
            draws and is_inside and recorder.is_stream and not is_stream_fetched_again
        ),
    }
    return [text for text, is_so in found.items() if is_so][:1]


def notice(firsts: list[FirstEpoch], load: Load) -> list[str]:
    """Returns the sentences that say what was restored and what still differs. It is called after the first step.

    The list is empty if the replay changed nothing and there is no difference to report. Restored RNG states are
    mentioned only if the job draws random numbers.
    """
    repaired = [(it, it.saved, it.choice.replay) for it in firsts if it.saved and it.choice.replay]
    steps_draw = not load.is_trainers and not rng.torchs_part(load.rng.states).equal(torch.get_rng_state())
    done: dict[str, None] = {}
    for _, saved, replay in repaired:
        loader_draws = bool(saved.given and replay.is_own and (saved.fetches_draw or saved.workers_draw))
        if replay.has_changed_order:
            done["the order of the samples"] = None
        if loader_draws or (replay.has_changed_rng and steps_draw):
            done["the random numbers"] = None
    sentences = [f"restored {' and '.join(done)} as of the save of {load.folder}."] if done else []
    if reached := max((saved.reached for first, saved, replay in repaired if replay.has_reordered), default=0):
        sentences.append(f"The script begins the epoch again, so the {reached:,} batches that it had taken come last.")
    sentences += dict.fromkeys(text for first, _, _ in repaired for text in _limits_of(first))
    if load.record and (lost := load.record.lost_backwards):
        sentences.append(
            f"The save came in the middle of an accumulation, so the gradients of {lost:,} batches are lost; "
            "saving only if accelerator.sync_gradients avoids that."
        )
    return sentences if done or not sentences else [f"resumed from {load.folder}.", *sentences]
