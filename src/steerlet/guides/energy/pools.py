"""An LM's samples for held-out windows, and energies' scores of them. Both are cached, a window at a time.

So energies are compared on the same samples, a stopped evaluation goes on where it was, and ranks share the work with
no other link between them.
"""

import heapq
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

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
_SAMPLED_AT_ONCE_ON_CPU = 64
_SAMPLED_AT_ONCE_ON_GPU = 512
_SCORED_AT_ONCE = 64


def cached(key: object, compute: Callable[[], Any]) -> Any:
    """The JSON value that `compute` gives, which is stored on disk under `key` and computed only once."""

    def write(folder: Path) -> None:
        (folder / "value.json").write_text(json.dumps(compute()))

    folder = build_once(f"pools/{digest([_CACHE_VERSION, key])}", write)
    return json.loads((folder / "value.json").read_text())


@dataclass(frozen=True)
class Window:
    """A held-out prefix and its real continuation.

    `place` is its rank among those that were chosen. The costlier analyses take only the first few.
    """

    place: int
    document: int
    prefix: Ids
    real: Ids
    is_templated: bool = False

    def context(self, tokens: Tokens) -> Ids:
        """What an LM is given for its prefix."""
        return of_prefix(self.prefix, self.is_templated).context(tokens)


class Pool(NamedTuple):
    """A window's n samples, and 1 + n scores: the real continuation's, and then each sample's."""

    texts: list[Ids]
    scores: Tensor


def choose_windows(energy: Energy, source: Source, protocol: EnergyProtocol) -> list[Window]:
    """The held-out windows with the lowest hashes, so that asking for more keeps those that are cached."""
    spec = energy.spec
    cutter = Windows(energy.tokens, spec.prefix_tokens, spec.continuation_tokens, spec.chat)

    def hashed_windows() -> Iterator[tuple[int, int, Ids, Ids]]:
        for document in islice(source.documents(protocol.split), _MOST_DOCUMENTS):
            identity = document.identity()
            for start, prefix, real in cutter.of([document], SkipCounter())[0]:
                yield integer("window", identity, start), identity, prefix, real

    windows = []
    for place, (_, identity, prefix, real) in enumerate(heapq.nsmallest(protocol.prefixes, hashed_windows())):
        windows.append(Window(place, identity, prefix, real, spec.chat))
    if not windows:
        raise source.lacks(protocol.split, f"document of over {spec.prefix_tokens} tokens")
    return windows


def token_log_probs(lm: FrozenLM, window: Window, texts: list[Ids]) -> list[Tensor]:
    """For each text, the LM's log-probability of each of its tokens, after the window's prefix."""
    longest = max(map(len, texts))
    padded = [ids + [0] * (longest - len(ids)) for ids in texts]
    reading = lm.teacher_force([window.context(lm.tokens)], torch.tensor([padded], device=lm.device))
    log_probs = reading.log_probs[0].double().cpu()  # [texts, longest]
    return [row[: len(ids)] for row, ids in zip(log_probs, texts, strict=True)]


@dataclass(frozen=True)
class Pools:
    """Draws an LM's samples and an energy's scores of them, through the cache."""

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
        """`count` continuations of `context`. Each is cut after its first EOS, as the energy reads it."""

        def draw() -> list[Ids]:
            lm_context = of_prefix(context, self.energy.spec.chat).context(self.lm.tokens)
            batch = Batch(self.lm, [lm_context], [], length)
            keys: list[Key] = [(self.seed, "evaluate", digest(context), number) for number in range(count)]
            at_once = _SAMPLED_AT_ONCE_ON_CPU if self.lm.device.type == "cpu" else _SAMPLED_AT_ONCE_ON_GPU
            rows = []
            for start in range(0, count, at_once):
                rows += decode(batch.with_keys([keys[start : start + at_once]]), sampling)[0].tolist()
            return [self.lm.tokens.through_eos(ids) for ids in rows]

        return cached([self.lm_key, self.energy.spec.chat, context, count, length, asdict(sampling)], draw)

    def scores(self, prefix: Ids, texts: list[Ids]) -> Tensor:
        """The energy's s of each continuation of `prefix`."""

        def weigh() -> list[float]:
            scores = []
            for start in range(0, len(texts), _SCORED_AT_ONCE):
                group = texts[start : start + _SCORED_AT_ONCE]
                scores += self.energy.weigh(self.lm.tokens, [prefix], [group])[0].tolist()
            return scores

        return torch.tensor(cached([self.energy_key, prefix, texts], weigh), dtype=torch.float64)

    def pool(self, window: Window, count: int, sampling: Sampling = _PLAIN) -> Pool:
        texts = self.samples(window.prefix, count, self.energy.spec.continuation_tokens, sampling)
        return Pool(texts, self.scores(window.prefix, [window.real, *texts]))

    def block_gain(self, window: Window, count: int, block: int) -> float:
        """The real-in-pool bound of resampling block by block: the sum of `bound_gain` over the blocks.

        Each block's pool goes on from the real text.
        """
        window_tokens = self.energy.spec.continuation_tokens
        total = 0.0
        for start in range(0, len(window.real), block):
            past = window.real[:start]
            blocks = self.samples(window.prefix + past, count - 1, min(block, window_tokens - start))
            real = window.real[: start + block]
            sampled = [past + ids for ids in blocks]
            scores = self.scores(window.prefix, [real, *sampled])
            total += float(bound_gain(scores[0], scores[1:]))
        return total

    def token_gains(self, window: Window, count: int) -> Tensor:
        """What the energy adds to the log-probability of each real token (Deng et al., ICLR 2020).

        log P_joint(x_t | x_<t) − log P(x_t | x_<t) = log E[exp s | x_≤t] − log E[exp s | x_<t], where each mean is
        over `count` of the LM's completions.
        """
        window_tokens = self.energy.spec.continuation_tokens
        log_means = []
        for length in range(len(window.real)):
            past = window.real[:length]
            completions = self.samples(window.prefix + past, count, window_tokens - length)
            scores = self.scores(window.prefix, [past + ids for ids in completions])
            log_means.append(log_mean_exp(scores))
        log_means.append(self.scores(window.prefix, [window.real])[0])  # The whole text has nothing left to complete.
        return torch.stack(log_means).diff()
