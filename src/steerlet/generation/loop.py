"""The one decoding loop. Negatives for training and text for users both come from it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from steerlet.keys import Key, uniforms
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.paths import Trunk
from steerlet.lm.sampling import UNIFORMS_PER_DRAW, draw
from steerlet.lm.settings import Sampling

# Finished rows leave the batch once they are this share of it, since leaving moves the cache. Compiled steps keep
# their shapes, and so their rows.
_SHARE_THAT_LEAVES = 1 / 8

# Given the tokens so far [rows, T], the row that each row is to go on from, or None to leave them as they are.
Ancestors = Callable[[Tensor], Tensor | None]


def _tokens_between_looks(device: torch.device) -> int:
    """Asking which rows have finished makes the host wait for a GPU, so there it is seldom asked."""
    return 1 if device.type == "cpu" else 16


def decode(
    lm: FrozenLM,
    prefill: Trunk,
    keys: Sequence[Sequence[Key]],
    new_tokens: int,
    sampling: Sampling,
    stop_at_eos: bool = False,
    ancestors: Ancestors | None = None,
) -> Tensor:
    """Write one continuation for each of `keys[context][branch]`, as tokens [contexts, branches, T].

    A continuation depends on its context and its key alone, unless `ancestors` resamples them. EOS is an ordinary
    token, and rows go on past it. `stop_at_eos` is for users' text: what follows a row's EOS means nothing, T may be
    smaller, and no id is drawn that the tokenizer lacks.
    """
    shape = (len(keys), len(keys[0]))
    randomness = np.stack([uniforms(key, new_tokens * UNIFORMS_PER_DRAW) for row in keys for key in row])
    draws = torch.from_numpy(randomness).to(lm.device).unflatten(1, (new_tokens, UNIFORMS_PER_DRAW))
    stops = torch.tensor(lm.stops, dtype=torch.long, device=lm.device)
    live = torch.arange(len(draws), device=lm.device)
    written = torch.zeros(len(draws), new_tokens, dtype=torch.long, device=lm.device)
    may_leave = ancestors is None and not lm.is_compiled
    with lm.running():
        branches = prefill.branch(shape[1], new_tokens)
        for length in range(1, new_tokens + 1):
            logits = branches.logits()
            if stop_at_eos and len(lm.unspellable):
                logits.index_fill_(1, lm.unspellable, -torch.inf)
            written[live, length - 1] = draw(logits, draws[live, length - 1], sampling)
            if length == new_tokens:
                break
            if stop_at_eos and length % _tokens_between_looks(lm.device) == 0:
                going = (~torch.isin(written[live, :length], stops).any(1)).nonzero()[:, 0]
                if not len(going):
                    break
                if may_leave and len(going) <= (1 - _SHARE_THAT_LEAVES) * len(live):
                    live = live[going]
                    branches.select(going)
            if ancestors and (chosen := ancestors(written[:, :length])) is not None:
                written = written[chosen]
                branches.select(chosen)
            branches.step(written[live, length - 1])
    return written[:, :length].unflatten(0, shape)
