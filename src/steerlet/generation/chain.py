"""The guides that take part in decoding, wrapped around the LM as one `Start`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Start, Weighted, Wrapper, has, unguided
from steerlet.lm.decoding import DecodeState

#: A guide with none of these methods has nothing that a weight could multiply.
_METHODS_WITH_A_WEIGHT = ("score", "weigh", "adjust", "vectors")


class _Adjusted(Wrapper):
    """A decoding state whose logits pass through each guide's `adjust`.

    `adjust` is given rows whose texts are equally long, so that it never meets padding.
    """

    def __init__(self, guides: Sequence[Weighted], start: Start, batch: Batch) -> None:
        super().__init__(start(batch))
        self.guides = guides
        self.device = batch.lm.device
        contexts = []
        for ids in batch.contexts:
            contexts += [torch.tensor(ids)] * batch.copies
        self.tokens = pad_sequence(contexts, batch_first=True, padding_side="left").to(self.device)  # [rows, T]
        longest = self.tokens.shape[1]
        self._group_rows([longest - len(ids) for ids in contexts])

    def _group_rows(self, paddings: list[int]) -> None:
        """Note which rows have the same number of padding tokens."""
        self.paddings = paddings
        by_padding = defaultdict(list)
        for row, padding in enumerate(paddings):
            by_padding[padding].append(row)
        self.groups = {padding: torch.tensor(rows, device=self.device) for padding, rows in by_padding.items()}

    def logits(self) -> Tensor:
        logits = self.inner.logits()  # [rows, vocabulary]
        hidden = self.inner.hidden().float()  # [rows, width]
        for weighted in self.guides:
            for padding, rows in self.groups.items():
                logits[rows] = _adjusted(weighted, logits[rows], self.tokens[rows, padding:], hidden[rows])
        return logits

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        self.tokens = torch.cat([self.tokens, tokens[:, None]], dim=1)

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        self.tokens = self.tokens[rows]
        self._group_rows([self.paddings[row] for row in rows.tolist()])


def _adjusted(weighted: Weighted, before: Tensor, tokens: Tensor, hidden: Tensor) -> Tensor:
    """The logits `before` [rows, vocabulary], moved by the guide's weight times its change."""
    after = weighted.guide.adjust(before.clone(), tokens, hidden)
    if not isinstance(after, Tensor) or after.shape != before.shape:
        raise UserError(f"{weighted.name} must give logits of the shape that it was given, {list(before.shape)}.")
    moved = after.float()
    if weighted.weight != 1:
        moved = before + weighted.weight * (after - before)
    # A token that is ruled out stays so at any weight. The arithmetic above makes NaN of it.
    is_ruled_out = before.isneginf() | after.isneginf()
    return moved.masked_fill(is_ruled_out, -torch.inf)


def _checked_vectors(weighted: Weighted, batch: Batch) -> Mapping[int, Tensor]:
    """A guide's vectors by layer, each [width] or [contexts, width]."""
    layers = len(batch.lm.forward.layers)
    width = batch.lm.forward.config.hidden_size
    name = weighted.name
    vectors = weighted.guide.vectors(batch)
    if not isinstance(vectors, Mapping) or not all(layer in range(layers) for layer in vectors):
        raise UserError(f"{name} must give its vectors by layer, as a dict with keys from 0 to {layers - 1}.")
    shapes = [(width,), (len(batch.contexts), width)]
    for vector in vectors.values():
        if not isinstance(vector, Tensor) or vector.shape not in shapes:
            raise UserError(f"{name} must give each vector as a tensor of [{width}] or [contexts, {width}].")
    return vectors


def _with_vectors(guides: Sequence[Weighted], start: Start, batch: Batch) -> DecodeState:
    """The batch's decoding state, with the guides' vectors added to the residual stream."""
    total = dict(batch.vectors)
    for weighted in guides:
        for layer, vector in _checked_vectors(weighted, batch).items():
            total[layer] = total.get(layer, 0) + weighted.weight * vector.to(batch.lm.device, torch.float32)
    # The vectors change how the contexts are read, so an earlier prefill is of no use.
    return start(replace(batch, vectors=total, _prefills=[]))


def _around(weighted: Weighted, method: str, inner: Start, batch: Batch) -> DecodeState:
    """The decoding state that a guide's `method` builds around the `inner` guides.

    Only the innermost guide may do without `start`, or those inside it would be dropped in silence.
    """
    has_started = False

    def start(inner_batch: Batch) -> DecodeState:
        nonlocal has_started
        has_started = True
        return inner(inner_batch)

    state = getattr(weighted.guide, method)(batch, start)
    if not has_started and inner is not unguided:
        raise UserError(f"{weighted.name} runs the LM itself, so it must come before every other guide that steers.")
    return state


def _having(guides: Sequence[Weighted], method: str) -> list[Weighted]:
    return [weighted for weighted in guides if has(weighted.guide, method)]


def _wrapped(start: Start, guides: Sequence[Weighted], method: str) -> Start:
    """`start` inside each guide that has `method`, the first guide innermost."""
    for weighted in _having(guides, method):
        if weighted.weight != 1 and not has(weighted.guide, *_METHODS_WITH_A_WEIGHT):
            raise UserError(f"{weighted.name} takes no weight. Leave it out.")
        start = partial(_around, weighted, method, start)
    return start


def chained(guides: Sequence[Weighted]) -> Start:
    """What starts the decoding of a batch under all the guides, in the order that `contract.py` gives."""
    start = _wrapped(unguided, guides, "steer")

    # These go into the batch on its way in, so every guide that steers sees an LM that has them.
    adding = _having(guides, "vectors")
    if adding:
        start = partial(_with_vectors, adding, start)

    start = _wrapped(start, guides, "feed")
    adjusting = _having(guides, "adjust")
    if adjusting:
        start = partial(_Adjusted, adjusting, start)
    return _wrapped(start, guides, "constrain")
