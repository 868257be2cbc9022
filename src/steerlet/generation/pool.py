"""What the scorers make of a pool of texts, which may still be growing."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from steerlet.generation.contract import Weighted
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids


@dataclass(frozen=True)
class Text:
    """`shown` is what a scorer is given: the tokens up to the text's end, and then EOS if it has one."""

    ids: Ids
    shown: Ids
    ended: bool
    is_cut_off: bool  # Guides left it no token to go on with
    stop_token: int | None = None

    @classmethod
    def of(cls, written: Ids, lm: FrozenLM) -> "Text":
        stop = next((place for place, token in enumerate(written) if token < 0 or token in lm.stops), None)
        if stop is None:
            return cls(written, written, False, False)
        last, ids = written[stop], written[:stop]
        return cls(
            ids,
            [*ids, max(last, 0) if lm.tokens.eos is None else lm.tokens.eos],
            last >= 0,
            last < 0,
            last if last >= 0 else None,
        )


def log_weights(texts: Sequence[Text], scored: Sequence[tuple[Weighted, Tensor]]) -> Tensor:
    """Σ weight × score, to which a missing score adds nothing. It is −∞ for a text that is ruled out."""
    total = torch.tensor([-torch.inf if text.is_cut_off else 0.0 for text in texts], dtype=torch.float64)
    for one, scores in scored:
        total += (one.weight * scores.nan_to_num(0, 0, 0)).masked_fill(scores.isneginf(), -torch.inf)
    return total
