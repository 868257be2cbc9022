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
    """One row of the decoding loop, cut at its end.

    Attributes:
        ids: Its tokens, without the one that ended it.
        shown: What a scorer is given: `ids`, and then EOS if the text is over.
        ended: Whether a stop token or a stop string ended it.
        is_cut_off: Whether guides left it no token to go on with.
        stop_token: The token that ended it, if one did.
    """

    ids: Ids
    shown: Ids
    ended: bool = False
    is_cut_off: bool = False
    stop_token: int | None = None

    @classmethod
    def of(cls, written: Ids, lm: FrozenLM) -> "Text":
        """The text in what the loop wrote. A negative id there means that guides ruled out every token."""
        for place, token in enumerate(written):
            is_cut_off = token < 0
            if not is_cut_off and token not in lm.stops:
                continue
            ids = written[:place]
            eos = lm.tokens.eos
            if eos is None:
                eos = max(token, 0)
            if is_cut_off:
                return cls(ids, [*ids, eos], is_cut_off=True)
            return cls(ids, [*ids, eos], ended=True, stop_token=token)
        return cls(written, written)


def log_weights(texts: Sequence[Text], scored: Sequence[tuple[Weighted, Tensor]]) -> Tensor:
    """For each text, Σ weight × score over the scorers. It is −∞ for a text that is ruled out."""
    starts = [-torch.inf if text.is_cut_off else 0.0 for text in texts]
    total = torch.tensor(starts, dtype=torch.float64)
    for scorer, scores in scored:
        finite = scores.nan_to_num(nan=0, posinf=0, neginf=0)  # A score of +∞ is missing, and adds nothing.
        total += (scorer.weight * finite).masked_fill(scores.isneginf(), -torch.inf)
    return total
