"""An LM's samples for held-out windows, and energies' scores of them. Both are cached, a window at a time.

So energies are compared on the same samples, a stopped evaluation goes on where it was, and ranks share the work with
no other link between them.
"""

import heapq
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from steerlet.data.documents import SkipCounter
from steerlet.evaluation.source import Source
from steerlet.generation.contract import Batch
from steerlet.generation.loop import decode
from steerlet.generation.prompts import of_prefix
from steerlet.guides.energy.guide import Energy
from steerlet.guides.energy.partition import bound_gain, log_mean_exp
from steerlet.guides.energy.settings import EnergyProtocol
from steerlet.guides.energy.windows import Windows
from steerlet.keys import Key, digest, integer
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Sampling
from steerlet.storage import build_once
from steerlet.tokenization.tokens import Ids, Tokens

_PLAIN = Sampling()
_CACHE_VERSION = 2  # Raise it when the same key would give another value.
_MOST_DOCUMENTS = 20_000  # That windows are chosen from


def cached(key: object, compute: Callable[[], Any]) -> Any:
    folder = build_once(
        f"pools/{digest([_CACHE_VERSION, key])}", lambda new: (new / "value.json").write_text(json.dumps(compute()))
    )
    return json.loads((folder / "value.json").read_text())


@dataclass(frozen=True)
class Window:
    """`place` is its rank among those that were chosen. The costlier analyses take only the first few."""

    place: int
    document: int
    prefix: Ids
    real: Ids
    is_templated: bool = False

    def context(self, tokens: Tokens) -> Ids:
        """What an LM is given for its prefix."""
        return of_prefix(self.prefix, self.is_templated).context(tokens)


def choose_windows(energy: Energy, source: Source, protocol: EnergyProtocol) -> list[Window]:
    """Those with the lowest hashes, so that asking for more keeps those that are cached."""
    cutter = Windows(energy.tokens, energy.spec.prefix_tokens, energy.spec.continuation_tokens, energy.spec.chat)
    documents = islice(source.documents(protocol.split), _MOST_DOCUMENTS)
    found = (
        (integer("window", identity := document.identity(), start), identity, prefix, real)
        for document in documents
        for start, prefix, real in cutter.of([document], SkipCounter())[0]
    )
    if chosen := heapq.nsmallest(protocol.prefixes, found):
        return [Window(place, *window[1:], energy.spec.chat) for place, window in enumerate(chosen)]
    raise source.lacks(protocol.split, f"document of over {energy.spec.prefix_tokens} tokens")


def token_log_probs(lm: FrozenLM, window: Window, texts: list[Ids]) -> list[Tensor]:
    longest = max(map(len, texts))
    padded = torch.tensor([[ids + [0] * (longest - len(ids)) for ids in texts]], device=lm.device)
    rows = lm.teacher_force([window.context(lm.tokens)], padded).log_probs[0].double().cpu()
    return [row[: len(ids)] for row, ids in zip(rows, texts, strict=True)]


@dataclass(frozen=True)
class Pools:
    lm: FrozenLM
    energy: Energy
    seed: int

    @cached_property
    def lm_key(self) -> list[Any]:
        return [self.lm.key, self.lm.precision, self.seed]

    @cached_property
    def energy_key(self) -> list[Any]:
        return [self.energy.fingerprint, asdict(self.energy.spec), self.energy.network.sums]

    def samples(self, context: Ids, count: int, length: int, sampling: Sampling = _PLAIN) -> list[Ids]:
        """Each is cut after its first EOS, as the energy reads it."""

        def draw() -> list[Ids]:
            batch, rows = (
                Batch(self.lm, [of_prefix(context, self.energy.spec.chat).context(self.lm.tokens)], [], length),
                [],
            )
            keys: list[Key] = [(self.seed, "evaluate", digest(context), number) for number in range(count)]
            size = 64 if self.lm.device.type == "cpu" else 512
            for start in range(0, count, size):
                rows += decode(batch.with_keys([keys[start : start + size]]), sampling)[0].tolist()
            return [self.lm.tokens.through_eos(ids) for ids in rows]

        return cached([self.lm_key, self.energy.spec.chat, context, count, length, asdict(sampling)], draw)

    def scores(self, prefix: Ids, texts: list[Ids]) -> Tensor:
        def weigh() -> list[float]:
            parts = (texts[start : start + 64] for start in range(0, len(texts), 64))
            return [s for part in parts for s in self.energy.weigh(self.lm.tokens, [prefix], [part])[0].tolist()]

        return torch.tensor(cached([self.energy_key, prefix, texts], weigh), dtype=torch.float64)

    def pool(self, window: Window, count: int, sampling: Sampling = _PLAIN) -> tuple[list[Ids], Tensor]:
        """Samples, and the scores of the real continuation and then of each."""
        texts = self.samples(window.prefix, count, self.energy.spec.continuation_tokens, sampling)
        return texts, self.scores(window.prefix, [window.real, *texts])

    def block_gain(self, window: Window, count: int, block: int) -> float:
        """The real-in-pool bound of resampling block by block: each block's pool goes on from the real text."""
        total, size = 0.0, self.energy.spec.continuation_tokens
        for start in range(0, len(window.real), block):
            past = window.real[:start]
            drawn = self.samples(window.prefix + past, count - 1, min(block, size - start))
            scores = self.scores(window.prefix, [window.real[: start + block], *(past + ids for ids in drawn)])
            total += float(bound_gain(scores[0], scores[1:]))
        return total

    def token_gains(self, window: Window, count: int) -> Tensor:
        """log P_joint(x_t | x_<t) − log P(x_t | x_<t) = log E[exp s | x_≤t] − log E[exp s | x_<t], over completions."""
        means, size = [], self.energy.spec.continuation_tokens
        for done in range(len(window.real)):
            past = window.real[:done]
            completions = self.samples(window.prefix + past, count, size - done)
            means.append(log_mean_exp(self.scores(window.prefix, [past + ids for ids in completions])))
        return torch.stack([*means, self.scores(window.prefix, [window.real])[0]]).diff()
