"""The one decoding loop. Negatives for training and text for users both come from it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Start, unguided
from steerlet.keys import uniforms
from steerlet.lm.decoding import end_turn
from steerlet.lm.graphs import has_static_steps
from steerlet.lm.sampling import UNIFORMS_PER_DRAW, draw
from steerlet.models.devices import is_on_host
from steerlet.models.settings import Sampling

# In place of a token, where guides left none to draw or gave NaN. Either ends its text.
_RULED_OUT, _BROKEN = -1, -2
# Finished rows leave the batch once they are this share of it, since leaving moves the cache. A step of fixed shapes
# must also be captured again, so there a batch has only a few sizes.
_SHARE_THAT_LEAVES, _SHARE_THAT_LEAVES_FIXED_SHAPES = 1 / 8, 1 / 2

# Given the tokens so far [rows, T], the row that each row is to go on from, or None to leave them as they are.
Ancestors = Callable[[Tensor], Tensor | None]


def _tokens_between_looks(device: torch.device) -> int:
    """Asking which rows have finished makes the host wait for a GPU, so there it is seldom asked."""
    return 1 if is_on_host(device) else 16


def _guided_draw(logits: Tensor, randomness: Tensor, sampling: Sampling) -> Tensor:
    peak = logits.amax(-1)
    tokens = draw(logits, randomness, sampling)
    return tokens.masked_fill_(~peak.isfinite(), _BROKEN).masked_fill_(peak.isneginf(), _RULED_OUT)


def decode(
    batch: Batch,
    sampling: Sampling,
    start: Start = unguided,
    for_users: bool = False,
    ancestors: Ancestors | None = None,
    is_done: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Write one continuation for each of the batch's keys, as tokens [contexts, copies, T].

    A continuation depends on its context and its key alone, unless `ancestors` resamples them. EOS is an ordinary
    token, and rows go on past it. But in text `for_users`, what follows a row's end means nothing, T may be smaller,
    no id is drawn that the tokenizer lacks, and a negative one means that guides ruled out every token.
    `is_done` is then given the tokens so far after each one, and says which rows need no more.
    """
    lm, new_tokens = batch.lm, batch.new_tokens
    randomness = np.stack([uniforms(key, new_tokens * UNIFORMS_PER_DRAW) for row in batch.keys for key in row])
    draws = torch.from_numpy(randomness).to(lm.device).unflatten(1, (new_tokens, UNIFORMS_PER_DRAW))
    stops = torch.tensor([*lm.stops, _RULED_OUT, _BROKEN], device=lm.device)
    live = torch.arange(len(draws), device=lm.device)
    written = torch.zeros(len(draws), new_tokens, dtype=torch.long, device=lm.device)
    is_static, is_guided = has_static_steps(lm.forward, lm.device, lm.is_compiled), for_users and start is not unguided
    staying = 1 - (_SHARE_THAT_LEAVES_FIXED_SHAPES if is_static else _SHARE_THAT_LEAVES)
    with lm.running():
        state = start(batch)
        for length in range(1, new_tokens + 1):
            logits = state.logits()
            if for_users and len(lm.untokenizable_ids):
                logits.index_fill_(1, lm.untokenizable_ids, -torch.inf)
            written[live, length - 1] = (_guided_draw if is_guided else draw)(logits, draws[live, length - 1], sampling)
            del logits  # Or the step would hold two sets of them.
            if length == new_tokens:
                break
            if for_users and (is_done or length % _tokens_between_looks(lm.device) == 0):
                has_ended = torch.isin(written[live, :length], stops).any(1)
                going = (~(has_ended | is_done(written[:, :length])[live] if is_done else has_ended)).nonzero()[:, 0]
                if not len(going):
                    break
                if not ancestors and len(going) <= staying * len(live):
                    live = live[going]
                    state.select(going)
            if ancestors and (chosen := ancestors(written[:, :length])) is not None:
                written = written[chosen]
                state.select(chosen)
            state.step(written[live, length - 1].clamp_(min=0))
            end_turn()
    if is_guided and ((written == _BROKEN) & (torch.isin(written, stops).cumsum(1) == 1)).any():
        raise UserError("a guide gave logits of NaN or +inf. Give numbers, or -inf to rule a token out.")
    return written[:, :length].unflatten(0, (-1, batch.copies))
