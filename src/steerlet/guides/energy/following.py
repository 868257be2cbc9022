"""An energy's score of texts that are still being written. It equals `Energy.weigh`, and reads nothing twice that it
need not: finished windows are kept as numbers, and a causal energy of prefixes keeps its cache.
"""

from typing import Any

import torch
from torch import Tensor

from steerlet.guides.energy.networks import CausalEnergy
from steerlet.lm.cache import KVCache
from steerlet.lm.forward import Forward
from steerlet.tokenization.tokens import Ids


class Follower:
    def __init__(self, energy: Any, prompt: Ids, rows: int) -> None:
        self.energy, self.prompt, self.size = energy, prompt, energy.spec.continuation_tokens
        self.is_incremental = isinstance(energy.network, CausalEnergy) and energy.spec.every_prefix
        self.settled = torch.zeros(rows, dtype=torch.float64)
        self.done = 0  # The tokens that `settled` covers
        self.cache: KVCache | None = None

    def select(self, rows: Tensor) -> None:
        self.settled = self.settled[rows]
        if self.cache is not None:
            self.cache.select(rows.to(self.cache.positions.device))

    def read(self, texts: list[Ids]) -> Tensor:
        """Each text goes on from the one given last time. Those that have not ended are equally long."""
        length = max(map(len, texts))
        while self.done < length:
            end = min(self.done - self.done % self.size + self.size, length)
            scores = self._tokens(texts, end) if self.is_incremental else self._window(texts)
            if end % self.size and not self.is_incremental:
                return self.settled + scores
            self.settled, self.done = self.settled + scores, end
        return self.settled

    def _window(self, texts: list[Ids]) -> Tensor:
        if not self.done:
            return self.energy.weigh(self.energy.tokens, [self.prompt], [[ids[: self.size] for ids in texts]])[0]
        scores, going = torch.zeros_like(self.settled), [row for row, ids in enumerate(texts) if len(ids) > self.done]
        scores[going] = self.energy.later_windows([(self.prompt, texts[row], self.done) for row in going])
        return scores

    def _tokens(self, texts: list[Ids], end: int) -> Tensor:
        network, count = self.energy.network, end - self.done
        forward, device = Forward(network.backbone), network.backbone.device
        padded = [ids[:end] + [0] * (end - len(ids)) for ids in texts]
        given = [ids[self.done :] for ids in padded]
        if self.done % self.size == 0:
            befores = [(self.prompt + ids[: self.done])[-self.energy.spec.prefix_tokens :] for ids in padded]
            befores = [network.tokens.after_bos(network.seen(before)) for before in befores]
            longest = max(map(len, befores))  # One that began with a BOS of its own is shorter, and has mostly ended.
            given = [x[: longest - len(x)] + x + ids for x, ids in zip(befores, given, strict=True)]
            self.cache = forward.new_cache(len(given), device)
        assert self.cache is not None
        with torch.no_grad():
            states = forward(self.cache, torch.tensor(given, device=device))[1]
            per_token = network.per_token(states[:, -count:]).double().cpu()
        return (per_token * (torch.arange(self.done, end) < torch.tensor(list(map(len, texts)))[:, None])).sum(1)
