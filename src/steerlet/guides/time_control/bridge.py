"""The Brownian bridge of Time Control (Wang et al., ICLR 2022, arXiv 2203.11370): its losses, plans and coherence."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

_LENGTH_QUANTILES = 256
_RIDGE = 1e-4


def _squared_distances(means: Tensor, candidates: Tensor) -> Tensor:
    return (means[:, None] - candidates).square().sum(-1)


def bridge_scores(first: Tensor, last: Tensor, t: Tensor, total: Tensor, candidates: Tensor) -> Tensor:
    """−‖z − (1 − t/T) z_a − (t/T) z_c‖² / (2 t (T − t) / T), as [triplets, candidates].

    A row uses its own triplet's ends and times for every candidate.
    """
    means = first.lerp(last, (t / total)[:, None])
    return -_squared_distances(means, candidates) / (2 * t * (total - t) / total)[:, None]


def motion_scores(earlier: Tensor, gap: Tensor, candidates: Tensor) -> Tensor:
    """−‖z − z_b‖² / (2 (c − b))"""
    return -_squared_distances(earlier, candidates) / (2 * gap)[:, None]


def contrast(scores: Tensor, right: Tensor, documents: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and whether its `right` candidate leads. That one's own document gives no negatives."""
    is_sibling = (documents[right, None] == documents).scatter_(1, right[:, None], False)
    scores = scores.masked_fill(is_sibling, -torch.inf)
    return F.cross_entropy(scores, right, reduction="none"), (scores.argmax(1) == right).float()


def innovations(latents: Tensor) -> Tensor:
    """e_t = z_{t+1} − z_t − (z_T − z₀) / T"""
    steps = latents.diff(dim=0)
    return steps - steps.mean(0)


def _root(covariance: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt() @ vectors.T


def _ridged(covariance: Tensor) -> Tensor:
    return covariance + (_RIDGE * covariance.diagonal().mean() + 1e-12) * torch.eye(len(covariance))


class Dynamics(nn.Module):
    """What training documents show: where they start and end, how long they are, and Σ. It stays on the CPU."""

    ends_mean: Tensor
    ends_covariance: Tensor
    sigma: Tensor
    lengths: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("ends_mean", torch.zeros(2 * size, dtype=torch.float64))
        self.register_buffer("ends_covariance", torch.eye(2 * size, dtype=torch.float64))
        self.register_buffer("sigma", torch.eye(size, dtype=torch.float64))
        self.register_buffer("lengths", torch.ones(_LENGTH_QUANTILES, dtype=torch.long))

    @classmethod
    def of(cls, documents: Sequence[Tensor]) -> "Dynamics":
        """Each document is its latents [sentences, d]. One of T steps gives Σ T − 1 degrees of freedom."""
        paths = [latents.double().cpu() for latents in documents]
        fitted = cls(paths[0].shape[1])
        ends = torch.stack([torch.cat([path[0], path[-1]]) for path in paths])
        fitted.ends_mean, fitted.ends_covariance = ends.mean(0), _ridged(ends.T.cov(correction=0))
        if errors := [innovations(path) for path in paths if len(path) > 2]:
            together = torch.cat(errors)
            fitted.sigma = _ridged(together.T @ together / (len(together) - len(errors)))
        places = (torch.arange(_LENGTH_QUANTILES) + 0.5) * len(paths) / _LENGTH_QUANTILES
        fitted.lengths = torch.tensor(sorted(map(len, paths)))[places.long()]
        return fitted

    def length(self, uniform: float) -> int:
        return int(self.lengths[int(uniform * _LENGTH_QUANTILES)])

    def ends(self, normals: Tensor, first: Tensor | None, last: Tensor | None) -> tuple[Tensor, Tensor]:
        """z₀ and z_T from their joint Gaussian, given those that are known. `normals` are 2d standard normals."""
        ends = (self.ends_mean + _root(self.ends_covariance) @ normals).view(2, -1)
        blocks = self.ends_covariance.unflatten(0, (2, -1)).unflatten(2, (2, -1))
        if first is not None and last is None:
            last = ends[1] + blocks[1, :, 0] @ torch.linalg.solve(blocks[0, :, 0], first - ends[0])
        elif last is not None and first is None:
            first = ends[0] + blocks[0, :, 1] @ torch.linalg.solve(blocks[1, :, 1], last - ends[1])
        return ends[0] if first is None else first, ends[1] if last is None else last

    def bridge(self, first: Tensor, last: Tensor, normals: Tensor) -> Tensor:
        """T + 1 latents from T standard normals [T, d].

        A walk, less t/T of where it ends, has the law of z ← z + (z_T − z)/R + √((R − 1)/R) · Σ^½ ε.
        """
        walk = F.pad((normals @ _root(self.sigma)).cumsum(0), (0, 0, 1, 0))
        return first + walk + torch.linspace(0, 1, len(walk), dtype=walk.dtype)[:, None] * (last - first - walk[-1])

    def law(self, place: int, count: int, known: Mapping[int, Tensor]) -> MultivariateNormal:
        """Of the latent at `place` in a document of `count` sentences, given others by their places.

        A bridge between Gaussian ends is Gaussian, so an end that is not known needs no draw.
        """
        size, steps = len(self.sigma), max(count - 1, 1)
        shares = torch.tensor([place, *known], dtype=torch.float64) / steps
        from_ends = torch.kron(torch.stack([1 - shares, shares], dim=1), torch.eye(size, dtype=torch.float64))
        pinned = steps * (shares.minimum(shares[:, None]) - shares.outer(shares))
        mean = from_ends @ self.ends_mean
        covariance = from_ends @ self.ends_covariance @ from_ends.T + torch.kron(pinned, self.sigma.contiguous())
        gain = torch.linalg.solve(covariance[size:, size:], covariance[size:, :size]).T
        surprise = torch.cat([mean[:0], *(latent.double() for latent in known.values())]) - mean[size:]
        left = covariance[:size, :size] - gain @ covariance[size:, :size]
        return MultivariateNormal(mean[:size] + gain @ surprise, (left + left.T) / 2)

    def jumps(self, latents: Tensor) -> Tensor:
        """e_tᵀ Σ⁻¹ e_t for each step, scaled so that their mean is the coherence score. It needs three sentences."""
        errors = innovations(latents.double().cpu())
        steps, size = errors.shape
        return (errors * torch.linalg.solve(self.sigma, errors.T).T).sum(1) * steps / ((steps - 1) * size)
