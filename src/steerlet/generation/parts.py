"""Work on a batch of texts, in as many parts as the device's memory asks for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from steerlet.generation.contract import Batch

T = TypeVar("T")


def _bytes_needed(batch: Batch, contexts: Sequence[int], copies: int) -> int:
    """The memory that so many copies of each of these contexts take."""
    longest = max(len(batch.contexts[index]) for index in contexts)
    return batch.lm.footprint.of_batch(len(contexts), longest, copies, batch.new_tokens)


def by_contexts(batch: Batch, work: Callable[[Batch, Sequence[int]], T]) -> list[T]:
    """What `work` gives for each part, which it gets with the indices of its contexts."""

    def cost(indices: Sequence[int]) -> int:
        return _bytes_needed(batch, indices, batch.copies)

    def work_on(indices: Sequence[int]) -> list[T]:
        if len(indices) == len(batch.contexts) == 1:  # The batch itself may have read its context already.
            return [work(batch, indices)]
        span = slice(indices[0], indices[-1] + 1)
        part = replace(
            batch, contexts=batch.contexts[span], keys=batch.keys[span], prompts=batch.prompts[span], _prefills=[]
        )
        return [work(part, indices)]

    return batch.lm.footprint.in_parts(range(len(batch.contexts)), batch.lm.device, cost, work_on)


def _by_copies(batch: Batch, work: Callable[[Batch], list[list[T]]], together: int) -> list[T]:
    """What `work` gives for each copy of a batch's one context. Each run of `together` copies stays in one part."""
    (keys,) = batch.keys

    def cost(starts: Sequence[int]) -> int:
        return _bytes_needed(batch, [0], len(starts) * together)

    def work_on(starts: Sequence[int]) -> list[T]:
        part = batch.with_keys([keys[starts[0] : starts[-1] + together]])
        return work(part)[0]

    return batch.lm.footprint.in_parts(range(0, batch.copies, together), batch.lm.device, cost, work_on)


def by_rows(batch: Batch, work: Callable[[Batch], list[list[T]]], together: int = 1) -> list[list[T]]:
    """What `work` gives for each row, as [contexts][copies].

    A context that is too large even alone has its copies parted too, in whole runs of `together`.
    """

    def work_on(part: Batch, _: Sequence[int]) -> list[list[T]]:
        if len(part.contexts) > 1:
            return work(part)
        return [_by_copies(part, work, together)]

    results = []
    for of_part in by_contexts(batch, work_on):
        results += of_part
    return results
