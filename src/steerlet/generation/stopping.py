"""Stopping criteria for each row of a batch: its own length limit and stop strings, and a client that has left."""

from bisect import bisect_left
from collections.abc import Sequence

from torch import Tensor

from steerlet.generation.pool import Text
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids


def before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(one) for one in stop if one in text), default=None)]


def settled(text: str, stop: Sequence[str]) -> str:
    """What is sure to stay of a growing text: not half a character, nor what may become a stop string."""
    text = text.rstrip("\ufffd")
    starts = range(max(len(text) - max(map(len, stop), default=0), 0), len(text))
    pending = next((start for start in starts if any(one.startswith(text[start:]) for one in stop)), None)
    return min(text[:pending], before_stop(text, stop), key=len)


def stopped_text(prompt: Prompt, written: Ids, lm: FrozenLM) -> Text:
    """A stop string ends a text with the token that completes it."""
    if not (params := prompt.params):
        return Text.of(written, lm)
    whole = Text.of(written[: params.new_tokens], lm)

    def has_stopped(length: int) -> bool:
        text = lm.tokens.decode(whole.ids[:length], prompt.ids, params.stop)
        return any(one in text for one in params.stop)

    if not (params.stop and has_stopped(len(whole.ids))):
        return whole
    ids = whole.ids[: bisect_left(range(len(whole.ids)), True, key=has_stopped)]
    return Text(ids, ids, True, False)


class StoppingCriteria:
    """The decoding loop's `is_done`. Each of `rows` is a prompt, and its sample's index unless it is a candidate."""

    def __init__(self, lm: FrozenLM, rows: list[tuple[Prompt, int | None]]) -> None:
        self.lm, self.rows = lm, rows
        self.finished: set[int] = set()

    def _look(self, row: int, written: Ids) -> bool:
        prompt, sample = self.rows[row]
        if not (params := prompt.params):
            return False
        if row in self.finished or (params.is_dropped and params.is_dropped()):
            return True
        text = stopped_text(prompt, written, self.lm)
        is_done = text.ended or text.is_cut_off or len(written) >= params.new_tokens
        if sample is not None:  # A candidate's row may come to hold another text.
            self.finished.update([row] if is_done else [])
            if params.on_text:
                params.on_text(sample, self.lm.tokens.decode(text.ids, prompt.ids, params.stop))
        return is_done

    def __call__(self, written: Tensor) -> Tensor:
        return written.new_tensor([self._look(row, ids) for row, ids in enumerate(written.tolist())]).bool()
