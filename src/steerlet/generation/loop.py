"""The one decoding loop. Negatives for training and text for users both come from it."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Start, unguided
from steerlet.keys import uniforms
from steerlet.lm.decoding import end_turn
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.graphs import has_static_steps
from steerlet.lm.sampling import UNIFORMS_PER_DRAW, draw
from steerlet.models.devices import is_on_host
from steerlet.models.settings import Sampling

#: In place of a token, where guides left none to draw. It ends its text.
_RULED_OUT = -1
#: The same, where a guide gave NaN or +∞
_BROKEN = -2
#: Finished rows leave the batch once they are this share of it, since leaving moves the cache.
_SHARE_THAT_LEAVES = 1 / 8
#: A step of fixed shapes must also be captured again, so there a batch has only a few sizes.
_SHARE_THAT_LEAVES_FIXED_SHAPES = 1 / 2
#: Asking which rows have finished makes the host wait for a GPU, so there it is seldom asked.
_TOKENS_BETWEEN_LOOKS_ON_A_GPU = 16

#: Given the tokens so far [rows, T], the row that each row is to go on from, or None to leave them as they are
Ancestors = Callable[[Tensor], Tensor | None]
#: Given the tokens so far [rows, T], which rows need no more
IsDone = Callable[[Tensor], Tensor]


def _randomness(batch: Batch) -> Tensor:
    """The uniform numbers behind every draw, [rows, new tokens, UNIFORMS_PER_DRAW]. A row's come from its key."""
    rows = []
    for keys in batch.keys:
        rows += [uniforms(key, batch.new_tokens * UNIFORMS_PER_DRAW) for key in keys]
    randomness = torch.from_numpy(np.stack(rows)).to(batch.lm.device)
    return randomness.unflatten(1, (batch.new_tokens, UNIFORMS_PER_DRAW))


def _guided_draw(logits: Tensor, randomness: Tensor, sampling: Sampling) -> Tensor:
    """A token for each row, or a mark where its logits allow none. To raise here would make the host wait."""
    peak = logits.amax(-1)
    tokens = draw(logits, randomness, sampling)
    tokens.masked_fill_(~peak.isfinite(), _BROKEN)
    tokens.masked_fill_(peak.isneginf(), _RULED_OUT)
    return tokens


def _share_that_leaves(lm: FrozenLM) -> float:
    if has_static_steps(lm.forward, lm.device, lm.is_compiled):
        return _SHARE_THAT_LEAVES_FIXED_SHAPES
    return _SHARE_THAT_LEAVES


def _unfinished(written: Tensor, live: Tensor, stops: Tensor, is_done: IsDone | None) -> Tensor:
    """The places in `live` of the rows that need more tokens. `written` is [all rows, T]."""
    is_finished = torch.isin(written[live], stops).any(1)
    if is_done:
        is_finished |= is_done(written)[live]
    return (~is_finished).nonzero()[:, 0]


def _refuse_broken_logits(written: Tensor, stops: Tensor) -> None:
    """Logits past the end of a row's text do not count, since nobody reads what they gave."""
    stops_so_far = torch.isin(written, stops).cumsum(1)
    if ((written == _BROKEN) & (stops_so_far == 1)).any():
        raise UserError("a guide gave logits of NaN or +inf. Give numbers, or -inf to rule a token out.")


def decode(
    batch: Batch,
    sampling: Sampling,
    start: Start = unguided,
    for_users: bool = False,
    ancestors: Ancestors | None = None,
    is_done: IsDone | None = None,
) -> Tensor:
    """Write one continuation for each of the batch's keys, as tokens [contexts, copies, T].

    A continuation depends on its context and its key alone, unless `ancestors` resamples them. EOS is an ordinary
    token, and rows go on past it. But in text `for_users`, what follows a row's end means nothing, T may be smaller,
    no id is drawn that the tokenizer lacks, and a negative one means that guides ruled out every token.
    `is_done` is then given the tokens so far after each one, and says which rows need no more.
    """
    lm = batch.lm
    randomness = _randomness(batch)
    stops = torch.tensor([*lm.stops, _RULED_OUT, _BROKEN], device=lm.device)
    written = torch.zeros(len(randomness), batch.new_tokens, dtype=torch.long, device=lm.device)
    live = torch.arange(len(randomness), device=lm.device)  # The rows of `written` that the state still holds

    is_guided = for_users and start is not unguided
    draw_tokens = _guided_draw if is_guided else draw
    share_that_stays = 1 - _share_that_leaves(lm)
    tokens_between_looks = _TOKENS_BETWEEN_LOOKS_ON_A_GPU
    if is_done or is_on_host(lm.device):
        tokens_between_looks = 1

    with lm.running():
        state = start(batch)
        for length in range(1, batch.new_tokens + 1):
            logits = state.logits()  # [live rows, vocabulary]
            if for_users and len(lm.untokenizable_ids):
                logits.index_fill_(1, lm.untokenizable_ids, -torch.inf)
            written[live, length - 1] = draw_tokens(logits, randomness[live, length - 1], sampling)
            del logits  # Or the step would hold two sets of them.
            if length == batch.new_tokens:
                break

            if for_users and length % tokens_between_looks == 0:
                unfinished = _unfinished(written[:, :length], live, stops, is_done)
                if not len(unfinished):
                    break
                # Under resampling no row leaves, since a finished one may yet take another's text.
                if not ancestors and len(unfinished) <= share_that_stays * len(live):
                    live = live[unfinished]
                    state.select(unfinished)

            if ancestors:
                parents = ancestors(written[:, :length])
                if parents is not None:
                    written = written[parents]
                    state.select(parents)

            tokens = written[live, length - 1].clamp_(min=0)  # The LM cannot read a mark, which is negative.
            state.step(tokens)
            end_turn()

    if is_guided:
        _refuse_broken_logits(written, stops)
    return written[:, :length].unflatten(0, (-1, batch.copies))
