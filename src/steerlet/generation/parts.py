"""A batch of texts, in as many parts as the device's memory asks for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from steerlet.generation.contract import Batch

T = TypeVar("T")


def _cost(batch: Batch, contexts: Sequence[int], copies: int) -> int:
    longest = max(len(batch.contexts[index]) for index in contexts)
    return batch.lm.footprint.of_batch(len(contexts), longest, copies, batch.new_tokens)


def by_contexts(batch: Batch, work: Callable[[Batch, Sequence[int]], T]) -> list[T]:
    """What `work` gives for each part, which it gets with the indices of its contexts."""

    def of_some(some: Sequence[int]) -> list[T]:
        if len(some) == len(batch.contexts) == 1:
            return [work(batch, some)]
        own = {name: getattr(batch, name)[some[0] : some[-1] + 1] for name in ("contexts", "keys", "prompts")}
        return [work(replace(batch, **own, _prefills=[]), some)]

    every = range(len(batch.contexts))
    return batch.lm.footprint.in_parts(every, batch.lm.device, lambda x: _cost(batch, x, batch.copies), of_some)


def by_rows(batch: Batch, work: Callable[[Batch], list[list[T]]], together: int = 1) -> list[list[T]]:
    """`work` gives [contexts][copies]. A lone context's copies are parted too, but for each `together` of them."""

    def of_contexts(part: Batch, _: Sequence[int]) -> list[list[T]]:
        if len(part.contexts) > 1:
            return work(part)

        def of_copies(starts: Sequence[int]) -> list[T]:
            return work(part.with_keys([part.keys[0][starts[0] : starts[-1] + together]]))[0]

        starts, lm = range(0, part.copies, together), part.lm
        return [lm.footprint.in_parts(starts, lm.device, lambda x: _cost(part, [0], len(x) * together), of_copies)]

    return [group for found in by_contexts(batch, of_contexts) for group in found]
