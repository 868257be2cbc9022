"""Probes of order: which of two sentences k apart came first? Each pair is asked once.

The linear probe on [u, v, v − u] must answer the opposite when u and v swap, which leaves w · (v − u). So it projects
each sentence once, and is cheap on any features. Its penalty is chosen on validation documents.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)  # On the linear probe's squared weights
_MLP_WIDTH = 128
_MLP_STEPS = 600
_MLP_BATCH = 256
_MLP_LR = 1e-3
_MLP_VALIDATIONS = 6


@dataclass(frozen=True)
class Sentences:
    """The features of several documents' sentences, one after another. They may be sparse."""

    features: Tensor
    lengths: list[int]

    @cached_property
    def owners(self) -> Tensor:
        """Each sentence's document."""
        return torch.arange(len(self.lengths)).repeat_interleave(torch.tensor(self.lengths))

    def earlier(self, k: int) -> Tensor:
        """The sentences that have another k places on, in their own document."""
        return (self.owners[:-k] == self.owners[k:]).nonzero()[:, 0]

    def project(self, weights: Tensor) -> Tensor:
        return (self.features @ weights[:, None])[:, 0]


def _logistic_loss(margins: Tensor) -> Tensor:
    """The mean of −log σ(margin). A margin is positive where a pair is put in the right order."""
    return F.softplus(-margins).mean()


def _linear_margins(split: Sentences, weights: Tensor, k: int) -> Tensor:
    """w · (v − u), for each sentence u and the sentence v that is k places after it."""
    projected = split.project(weights)
    earlier = split.earlier(k)
    return projected[earlier + k] - projected[earlier]


def _linear(train: Sentences, validation: Sentences, test: Sentences, k: int) -> Tensor:
    """The test pairs' margins under the linear probe whose penalty does best in validation."""
    weights = torch.zeros(train.features.shape[1], requires_grad=True)

    def loss_with_gradient(penalty: float) -> Tensor:
        loss = _logistic_loss(_linear_margins(train, weights, k)) + penalty / 2 * weights.square().sum()
        (weights.grad,) = torch.autograd.grad(loss, weights)
        return loss.detach()

    fits = []
    for penalty in _PENALTIES:  # Each starts from the one before.
        optimiser = torch.optim.LBFGS([weights], max_iter=30, history_size=10, line_search_fn="strong_wolfe")
        optimiser.step(partial(loss_with_gradient, penalty))
        fits.append(weights.detach().clone())
    best = min(fits, key=lambda fit: float(_logistic_loss(_linear_margins(validation, fit, k))))
    return _linear_margins(test, best, k)


def _mlp_margins(network: nn.Module, split: Sentences, earlier: Tensor, k: int) -> Tensor:
    """The margins of the pairs that start at `earlier`. Each pair is shown in one order, by a coin."""
    is_swapped = torch.rand(len(earlier)) < 0.5
    later = earlier + k
    u = split.features.index_select(0, torch.where(is_swapped, later, earlier)).to_dense()
    v = split.features.index_select(0, torch.where(is_swapped, earlier, later)).to_dense()
    logits = network(torch.cat([u, v, v - u], dim=1))[:, 0]
    return torch.where(is_swapped, -logits, logits)


@torch.no_grad()
def _all_mlp_margins(network: nn.Module, split: Sentences, k: int) -> Tensor:
    batches = split.earlier(k).split(_MLP_BATCH)
    return torch.cat([_mlp_margins(network, split, earlier, k) for earlier in batches])


def _mlp(train: Sentences, validation: Sentences, test: Sentences, k: int) -> Tensor:
    """The test pairs' margins under an MLP probe, at the step where it does best in validation."""
    validation_losses = []
    test_margins = []
    with torch.random.fork_rng([]):
        torch.manual_seed(k)
        network = nn.Sequential(nn.Linear(3 * train.features.shape[1], _MLP_WIDTH), nn.ReLU(), nn.Linear(_MLP_WIDTH, 1))
        optimiser = torch.optim.AdamW(network.parameters(), _MLP_LR)
        pairs = train.earlier(k)
        for step in range(1, _MLP_STEPS + 1):
            batch = pairs[torch.randint(len(pairs), (_MLP_BATCH,))]
            optimiser.zero_grad()
            _logistic_loss(_mlp_margins(network, train, batch, k)).backward()
            optimiser.step()
            if step % (_MLP_STEPS // _MLP_VALIDATIONS) == 0:
                validation_losses.append(float(_logistic_loss(_all_mlp_margins(network, validation, k))))
                test_margins.append(_all_mlp_margins(network, test, k))
    return test_margins[validation_losses.index(min(validation_losses))]


def probe(kind: str, train: Sentences, validation: Sentences, test: Sentences, k: int) -> list[tuple[int, list[float]]]:
    """For each test pair, its document and the counts (right, 1). It is empty if any split has no pairs."""
    if not all(len(split.earlier(k)) for split in (train, validation, test)):
        return []
    fit = _linear if kind == "linear" else _mlp
    with torch.enable_grad():
        margins = fit(train, validation, test, k)
    documents = test.owners[test.earlier(k)].tolist()
    right = ((margins.sign() + 1) / 2).tolist()  # A tie counts half.
    return [(document, [hit, 1]) for document, hit in zip(documents, right, strict=True)]
