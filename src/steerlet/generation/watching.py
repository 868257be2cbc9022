"""Each prompt's own terms within a batch: its length, its stop strings, and whoever listens to it."""

from bisect import bisect_left
from collections.abc import Sequence

from torch import Tensor

from steerlet.generation.pool import Text
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.tokens import Ids


def before_stop(text: str, stop: Sequence[str]) -> str:
    return text[: min((text.index(one) for one in stop if one in text), default=None)]


def settled(text: str, stop: Sequence[str]) -> str:
    """What is sure to stay of a growing text: not half a character, nor what may become a stop string."""
    text = text.rstrip("\ufffd")
    starts = range(max(len(text) - max(map(len, stop), default=0), 0), len(text))
    pending = next((start for start in starts if any(one.startswith(text[start:]) for one in stop)), None)
    return min(text[:pending], before_stop(text, stop), key=len)


def text_under(prompt: Prompt, written: Ids, lm: FrozenLM) -> Text:
    """A stop string ends a text with the token that completes it."""
    if not (terms := prompt.terms):
        return Text.of(written, lm)
    whole = Text.of(written[: terms.new_tokens], lm)

    def has_stopped(length: int) -> bool:
        text = lm.tokens.decode(whole.ids[:length], prompt.ids, terms.stop)
        return any(one in text for one in terms.stop)

    if not (terms.stop and has_stopped(len(whole.ids))):
        return whole
    ids = whole.ids[: bisect_left(range(len(whole.ids)), True, key=has_stopped)]
    return Text(ids, ids, True, False)


class Watch:
    """The decoding loop's `is_done`. Each of `rows` is a prompt, and its sample's index unless it is a candidate."""

    def __init__(self, lm: FrozenLM, rows: list[tuple[Prompt, int | None]]) -> None:
        self.lm, self.rows = lm, rows
        self.finished: set[int] = set()

    def _look(self, row: int, written: Ids) -> bool:
        prompt, sample = self.rows[row]
        if not (terms := prompt.terms):
            return False
        if row in self.finished or (terms.is_dropped and terms.is_dropped()):
            return True
        text = text_under(prompt, written, self.lm)
        is_done = text.ended or text.is_cut_off or len(written) >= terms.new_tokens
        if sample is not None:  # A candidate's row may come to hold another text.
            self.finished.update([row] if is_done else [])
            if terms.hear:
                terms.hear(sample, self.lm.tokens.decode(text.ids, prompt.ids, terms.stop))
        return is_done

    def __call__(self, written: Tensor) -> Tensor:
        return written.new_tensor([self._look(row, ids) for row, ids in enumerate(written.tolist())]).bool()
