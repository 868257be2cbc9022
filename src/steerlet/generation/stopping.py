"""Stopping criteria for each row of a batch: its own length limit and stop strings, and a client that has left."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from steerlet.generation.pool import Text
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids


def before_stop(text: str, stop: Sequence[str]) -> str:
    """The text up to its first stop string."""
    starts = [text.index(string) for string in stop if string in text]
    return text[: min(starts, default=len(text))]


def settled(text: str, stop: Sequence[str]) -> str:
    """What is sure to stay of a growing text: not half a character, nor what may become a stop string."""
    text = text.rstrip("\ufffd")  # Half a character decodes as this.
    end = len(before_stop(text, stop))
    longest_stop = max(map(len, stop), default=0)
    for start in range(max(len(text) - longest_stop, 0), end):
        tail = text[start:]
        if any(string.startswith(tail) for string in stop):
            return text[:start]
    return text[:end]


def stopped_text(prompt: Prompt, written: Ids, lm: FrozenLM) -> Text:
    """A row's text, under its prompt's own limit and stop strings. It keeps the token that completes such a string."""
    params = prompt.params
    if not params:
        return Text.of(written, lm)
    whole = Text.of(written[: params.new_tokens], lm)

    def has_stopped(length: int) -> bool:
        text = lm.tokens.decode(whole.ids[:length], prompt.ids, params.stop)
        return any(string in text for string in params.stop)

    if not (params.stop and has_stopped(len(whole.ids))):
        return whole
    shortest = bisect_left(range(len(whole.ids)), True, key=has_stopped)
    ids = whole.ids[:shortest]
    return Text(ids, ids, ended=True)


class RowOwner(NamedTuple):
    """Whose text a row of the batch holds. `sample` is its index, or None if the row is only a candidate."""

    prompt: Prompt
    sample: int | None


class StoppingCriteria:
    """The decoding loop's `is_done`. It also hands each sample's text so far to whoever streams it."""

    def __init__(self, lm: FrozenLM, owners: list[RowOwner]) -> None:
        self.lm = lm
        self.owners = owners
        self.finished: set[int] = set()

    def _is_done(self, row: int, written: Ids) -> bool:
        prompt, sample = self.owners[row]
        params = prompt.params
        if not params:
            return False
        if row in self.finished:
            return True
        if params.is_dropped and params.is_dropped():
            return True
        text = stopped_text(prompt, written, self.lm)
        is_done = text.ended or text.is_cut_off or len(written) >= params.new_tokens
        if sample is None:  # A candidate's row may come to hold another text, so nothing about it is final.
            return is_done
        if is_done:
            self.finished.add(row)
        if params.on_text:
            params.on_text(sample, self.lm.tokens.decode(text.ids, prompt.ids, params.stop))
        return is_done

    def __call__(self, written: Tensor) -> Tensor:
        """[rows], from the tokens so far [rows, T]."""
        is_done = [self._is_done(row, ids) for row, ids in enumerate(written.tolist())]
        return written.new_tensor(is_done).bool()
