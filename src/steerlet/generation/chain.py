"""The guides that take part in decoding, as one `Start`."""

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


class _Adjusted(Wrapper):
    """`adjust` is given rows whose texts are equally long, so that it never meets padding."""

    def __init__(self, guides: Sequence[Weighted], start: Start, batch: Batch) -> None:
        super().__init__(start(batch))
        self.guides, self.device = guides, batch.lm.device
        contexts = [torch.tensor(ids) for ids in batch.contexts for _ in range(batch.copies)]
        self.tokens = pad_sequence(contexts, batch_first=True, padding_side="left").to(self.device)
        self._group([self.tokens.shape[1] - len(ids) for ids in contexts])

    def _group(self, paddings: list[int]) -> None:
        self.paddings, by_padding = paddings, defaultdict(list)
        for row, padding in enumerate(paddings):
            by_padding[padding].append(row)
        self.groups = {padding: torch.tensor(rows, device=self.device) for padding, rows in by_padding.items()}

    def logits(self) -> Tensor:
        logits, hidden = self.inner.logits(), self.inner.hidden().float()
        for one in self.guides:
            for padding, rows in self.groups.items():
                before = logits[rows]
                after = one.guide.adjust(before.clone(), self.tokens[rows, padding:], hidden[rows])
                if not isinstance(after, Tensor) or after.shape != before.shape:
                    raise UserError(
                        f"{one.name} must give logits of the shape that it was given, {list(before.shape)}."
                    )
                is_out = before.isneginf() | after.isneginf()
                moved = after.float() if one.weight == 1 else before + one.weight * (after - before)
                logits[rows] = moved.masked_fill(is_out, -torch.inf)
        return logits

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        self.tokens = torch.cat([self.tokens, tokens[:, None]], dim=1)

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        self.tokens = self.tokens[rows]
        self._group([self.paddings[row] for row in rows.tolist()])


def _with_vectors(guides: Sequence[Weighted], start: Start, batch: Batch) -> DecodeState:
    lm, total = batch.lm, dict(batch.vectors)
    layers, width = len(lm.forward.layers), lm.forward.config.hidden_size
    for one in guides:
        given = one.guide.vectors(batch)
        if not isinstance(given, Mapping) or not all(layer in range(layers) for layer in given):
            raise UserError(f"{one.name} must give its vectors by layer, as a dict with keys from 0 to {layers - 1}.")
        for layer, vector in given.items():
            if not isinstance(vector, Tensor) or vector.shape not in ((width,), (len(batch.contexts), width)):
                raise UserError(f"{one.name} must give each vector as a tensor of [{width}] or [contexts, {width}].")
            total[layer] = total.get(layer, 0) + one.weight * vector.to(lm.device, torch.float32)
    return start(replace(batch, vectors=total, _prefills=[]))


def _around(one: Weighted, method: str, inner: Start, batch: Batch) -> DecodeState:
    """Only the innermost guide may do without `start`, or those inside it would be dropped in silence."""
    calls = []

    def start(given: Batch) -> DecodeState:
        calls.append(given)
        return inner(given)

    state = getattr(one.guide, method)(batch, start)
    if not calls and inner is not unguided:
        raise UserError(f"{one.name} runs the LM itself, so it must come before every other guide that steers.")
    calls.clear()
    return state


def _wrapped(start: Start, guides: Sequence[Weighted], *methods: str) -> Start:
    for method in methods:
        for one in (one for one in guides if has(one.guide, method)):
            if one.weight != 1 and not has(one.guide, "score", "weigh", "adjust", "vectors"):
                raise UserError(f"{one.name} takes no weight. Leave it out.")
            start = partial(_around, one, method, start)
    return start


def chained(guides: Sequence[Weighted]) -> Start:
    start = _wrapped(unguided, guides, "steer")
    if adding := [one for one in guides if has(one.guide, "vectors")]:
        start = partial(_with_vectors, adding, start)
    start = _wrapped(start, guides, "feed")
    if adjusting := [one for one in guides if has(one.guide, "adjust")]:
        start = partial(_Adjusted, adjusting, start)
    return _wrapped(start, guides, "constrain")
