"""Probes of order: which of two sentences k apart came first? Each pair is asked once.

The linear probe on [u, v, v − u] must answer the opposite when u and v swap, which leaves w · (v − u). So it projects
each sentence once, and is cheap on any features. Its penalty is chosen on validation documents.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
_MLP_WIDTH, _MLP_STEPS, _MLP_BATCH, _MLP_LOOKS = 128, 600, 256, 6


@dataclass(frozen=True)
class Sentences:
    """The features of several documents' sentences, one after another. They may be sparse."""

    features: Tensor
    lengths: list[int]

    @cached_property
    def owners(self) -> Tensor:
        return torch.arange(len(self.lengths)).repeat_interleave(torch.tensor(self.lengths))

    def earlier(self, k: int) -> Tensor:
        """The sentences that have another k places on, in their own document."""
        return (self.owners[:-k] == self.owners[k:]).nonzero()[:, 0]

    def project(self, weights: Tensor) -> Tensor:
        return (self.features @ weights[:, None])[:, 0]


def _linear(train: Sentences, validation: Sentences, test: Sentences, k: int) -> Tensor:
    def margins(split: Sentences, weights: Tensor) -> Tensor:
        places, earlier = split.project(weights), split.earlier(k)
        return places[earlier + k] - places[earlier]

    weights, fits = torch.zeros(train.features.shape[1], requires_grad=True), []
    for penalty in _PENALTIES:  # Each starts from the one before.
        optimiser = torch.optim.LBFGS([weights], max_iter=30, history_size=10, line_search_fn="strong_wolfe")

        def loss(penalty: float = penalty) -> Tensor:
            value = F.softplus(-margins(train, weights)).mean() + penalty / 2 * weights.square().sum()
            (weights.grad,) = torch.autograd.grad(value, weights)
            return value.detach()

        optimiser.step(loss)
        fits.append(weights.detach().clone())
    return margins(test, min(fits, key=lambda fit: float(F.softplus(-margins(validation, fit)).mean())))


def _mlp(train: Sentences, validation: Sentences, test: Sentences, k: int) -> Tensor:
    with torch.random.fork_rng([]):
        torch.manual_seed(k)
        network = nn.Sequential(nn.Linear(3 * train.features.shape[1], _MLP_WIDTH), nn.ReLU(), nn.Linear(_MLP_WIDTH, 1))

        def margins(split: Sentences, earlier: Tensor) -> Tensor:
            """Each pair is shown in one order, by a coin."""
            swapped = torch.rand(len(earlier)) < 0.5
            u, v = (split.features.index_select(0, earlier + k * side).to_dense() for side in (swapped, ~swapped))
            return network(torch.cat([u, v, v - u], dim=1))[:, 0] * (1 - 2 * swapped.float())

        optimiser, pairs, looks = torch.optim.AdamW(network.parameters(), 1e-3), train.earlier(k), []
        for step in range(1, _MLP_STEPS + 1):
            optimiser.zero_grad()
            F.softplus(-margins(train, pairs[torch.randint(len(pairs), (_MLP_BATCH,))])).mean().backward()
            optimiser.step()
            if step % (_MLP_STEPS // _MLP_LOOKS) == 0:
                with torch.no_grad():
                    held_out, tested = (
                        torch.cat([margins(split, part) for part in split.earlier(k).split(_MLP_BATCH)])
                        for split in (validation, test)
                    )
                looks.append((float(F.softplus(-held_out).mean()), tested))
    return min(looks, key=lambda look: look[0])[1]


def probe(kind: str, train: Sentences, validation: Sentences, test: Sentences, k: int) -> list[tuple[int, list[float]]]:
    """For each test pair, its document and (right, 1). A tie counts half. With no pairs in a split, there are none."""
    if not all(len(split.earlier(k)) for split in (train, validation, test)):
        return []
    with torch.enable_grad():
        margins = (_linear if kind == "linear" else _mlp)(train, validation, test, k)
    owners = test.owners[test.earlier(k)].tolist()
    return [(owner, [(sign + 1) / 2, 1]) for owner, sign in zip(owners, margins.sign().tolist(), strict=True)]
