"""An energy's score of texts that are still being written.

It equals `Energy.weigh`, and reads nothing twice that it need not: finished windows are kept as numbers, and a causal
energy of prefixes keeps its cache.
"""

from typing import Protocol

import torch
from torch import Tensor

from steerlet.guides.energy.networks import CausalEnergy, EnergyNetwork
from steerlet.guides.energy.settings import EnergySpec
from steerlet.guides.energy.windows import LaterWindow
from steerlet.lm.cache import KVCache
from steerlet.lm.forward import Forward
from steerlet.tokenization.tokens import Ids, Tokens


class _Energy(Protocol):
    """What a follower needs of the `Energy` that makes it."""

    network: EnergyNetwork
    spec: EnergySpec
    tokens: Tokens

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor: ...

    def later_windows(self, windows: list[LaterWindow]) -> Tensor: ...


class Follower:
    """Scores the growing continuations of one prompt, a row for each."""

    def __init__(self, energy: _Energy, prompt: Ids, rows: int) -> None:
        self.energy = energy
        self.prompt = prompt
        self.window_tokens = energy.spec.continuation_tokens
        #: Whether a token's score is final once it is read. Otherwise it is only when its window is full.
        self.is_incremental = isinstance(energy.network, CausalEnergy) and energy.spec.every_prefix
        #: Each row's score of its first `settled_tokens`, which no later token changes.
        self.settled = torch.zeros(rows, dtype=torch.float64)
        self.settled_tokens = 0
        self.cache: KVCache | None = None

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, which may repeat."""
        self.settled = self.settled[rows]
        if self.cache is not None:
            self.cache.select(rows.to(self.cache.positions.device))

    def read(self, texts: list[Ids]) -> Tensor:
        """Each text's score. It goes on from the one given last time, and those that have not ended are as long."""
        length = max(map(len, texts))
        while self.settled_tokens < length:
            window_start = self.settled_tokens - self.settled_tokens % self.window_tokens
            window_end = window_start + self.window_tokens
            end = min(window_end, length)
            if self.is_incremental:
                scores = self._score_new_tokens(texts, end)
            else:
                scores = self._score_window(texts)
                if end < window_end:  # The window will be scored again when it has grown.
                    return self.settled + scores
            self.settled = self.settled + scores
            self.settled_tokens = end
        return self.settled

    def _score_window(self, texts: list[Ids]) -> Tensor:
        """Each row's score of its first window that is not settled. A text that ended before it gets 0."""
        start = self.settled_tokens
        if start == 0:
            first_windows = [ids[: self.window_tokens] for ids in texts]
            return self.energy.weigh(self.energy.tokens, [self.prompt], [first_windows])[0]
        active = [row for row, ids in enumerate(texts) if len(ids) > start]
        scores = torch.zeros_like(self.settled)
        scores[active] = self.energy.later_windows([LaterWindow(self.prompt, texts[row], start) for row in active])
        return scores

    def _window_prefixes(self, network: CausalEnergy, texts: list[Ids]) -> list[Ids]:
        """What the network reads before each row's new window, all of one length."""
        prefixes = []
        for ids in texts:
            before = self.prompt + ids[: self.settled_tokens]
            prefix = network.visible_part(before[-self.energy.spec.prefix_tokens :])
            prefixes.append(network.tokens.after_bos(prefix))
        # One that began with a BOS of its own is shorter, and has mostly ended. It is padded with its own start.
        longest = max(map(len, prefixes))
        return [prefix[: longest - len(prefix)] + prefix for prefix in prefixes]

    def _score_new_tokens(self, texts: list[Ids], end: int) -> Tensor:
        """Each row's sum of scores over its tokens from `settled_tokens` to `end`, which lie in one window."""
        network = self.energy.network
        assert isinstance(network, CausalEnergy)
        forward = Forward(network.backbone)
        device = network.backbone.device
        start = self.settled_tokens

        padded = [ids[:end] + [0] * (end - len(ids)) for ids in texts]
        inputs = [ids[start:] for ids in padded]
        if start % self.window_tokens == 0:  # Each window is read afresh, after its own prefix.
            prefixes = self._window_prefixes(network, padded)
            inputs = [prefix + ids for prefix, ids in zip(prefixes, inputs, strict=True)]
            self.cache = forward.new_cache(len(inputs), device)
        assert self.cache is not None
        with torch.no_grad():
            states = forward(self.cache, torch.tensor(inputs, device=device))[1]
            per_token = network.per_token(states[:, -(end - start) :]).double().cpu()  # [rows, end − start]

        lengths = torch.tensor([len(ids) for ids in texts])
        is_in_text = torch.arange(start, end) < lengths[:, None]
        return (per_token * is_in_text).sum(1)
