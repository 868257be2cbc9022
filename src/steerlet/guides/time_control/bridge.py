"""The Brownian bridge of Time Control (Wang et al., ICLR 2022, arXiv 2203.11370): its losses, plans and coherence."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributions import MultivariateNormal

_LENGTH_QUANTILES = 256  # Of the training documents' numbers of sentences
# A covariance gets this share of its mean variance on its diagonal, and the floor too, so that it can be inverted.
_RIDGE = 1e-4
_RIDGE_FLOOR = 1e-12


class Contrast(NamedTuple):
    """Each triplet's contrastive loss, and 1.0 where its target scores highest."""

    loss: Tensor
    is_correct: Tensor


def _squared_distances(means: Tensor, candidates: Tensor) -> Tensor:
    """From each of means [triplets, d] to each of candidates [candidates, d]."""
    return (means[:, None] - candidates).square().sum(-1)


def bridge_scores(first: Tensor, last: Tensor, t: Tensor, total: Tensor, candidates: Tensor) -> Tensor:
    """Each candidate z's log-density as a triplet's middle, up to a constant, as [triplets, candidates].

    −‖z − (1 − t/T) z_a − (t/T) z_c‖² / (2 t (T − t) / T), with t = b − a and T = c − a. A row uses its own triplet's
    ends and times for every candidate.
    """
    means = first.lerp(last, (t / total)[:, None])
    twice_variances = 2 * t * (total - t) / total
    return -_squared_distances(means, candidates) / twice_variances[:, None]


def motion_scores(earlier: Tensor, gap: Tensor, candidates: Tensor) -> Tensor:
    """The same for the paper's ablation, Brownian motion: −‖z − z_b‖² / (2 (c − b)), where `gap` is c − b."""
    return -_squared_distances(earlier, candidates) / (2 * gap)[:, None]


def contrast(scores: Tensor, targets: Tensor, documents: Tensor) -> Contrast:
    """The contrastive loss, −log softmax(scores)[target], for each row of scores [triplets, candidates].

    `documents` says which one each candidate is from. The others from the target's own document are no negatives.
    """
    is_same_document = documents[targets, None] == documents
    is_left_out = is_same_document.scatter_(1, targets[:, None], False)
    scores = scores.masked_fill(is_left_out, -torch.inf)
    loss = F.cross_entropy(scores, targets, reduction="none")
    return Contrast(loss, is_correct=(scores.argmax(1) == targets).float())


def innovations(latents: Tensor) -> Tensor:
    """Each step of a path less its mean step: e_t = z_{t+1} − z_t − (z_T − z₀) / T, as [T, d]."""
    steps = latents.diff(dim=0)
    return steps - steps.mean(0)


def _square_root(covariance: Tensor) -> Tensor:
    """The symmetric one, V √Λ Vᵀ."""
    values, vectors = torch.linalg.eigh(covariance)
    return (vectors * values.clamp(min=0).sqrt()) @ vectors.T


def _ridged(covariance: Tensor) -> Tensor:
    ridge = _RIDGE * covariance.diagonal().mean() + _RIDGE_FLOOR
    return covariance + ridge * torch.eye(len(covariance))


class Dynamics(nn.Module):
    """The bridge that is fitted to training documents. It stays on the CPU.

    Attributes:
        ends_mean: Of a document's first and last latent together, [2d].
        ends_covariance: Of the same, [2d, 2d].
        sigma: Σ, the covariance of a step, [d, d]. Contrastive training does not make it I.
        lengths: Quantiles of the number of sentences.
    """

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
        """The dynamics of these documents, each given as its latents [sentences, d]."""
        paths = [latents.double().cpu() for latents in documents]
        fitted = cls(paths[0].shape[1])

        ends = torch.stack([torch.cat([path[0], path[-1]]) for path in paths])  # [documents, 2d]
        fitted.ends_mean = ends.mean(0)
        fitted.ends_covariance = _ridged(ends.T.cov(correction=0))

        # Σ = Σ_t e_t e_tᵀ / Σ (T − 1): a document's mean step takes one of its T degrees of freedom.
        by_document = [innovations(path) for path in paths if len(path) > 2]
        if by_document:
            errors = torch.cat(by_document)
            degrees_of_freedom = len(errors) - len(by_document)
            fitted.sigma = _ridged(errors.T @ errors / degrees_of_freedom)

        sorted_lengths = torch.tensor(sorted(map(len, paths)))
        ranks = (torch.arange(_LENGTH_QUANTILES) + 0.5) * len(paths) / _LENGTH_QUANTILES
        fitted.lengths = sorted_lengths[ranks.long()]
        return fitted

    def length(self, uniform: float) -> int:
        """The number of sentences at a quantile in [0, 1)."""
        return int(self.lengths[int(uniform * _LENGTH_QUANTILES)])

    def ends(self, normals: Tensor, first: Tensor | None, last: Tensor | None) -> tuple[Tensor, Tensor]:
        """z₀ and z_T from their joint Gaussian, given those that are known. `normals` are 2d standard normals."""
        size = len(self.sigma)
        covariance = self.ends_covariance
        drawn = self.ends_mean + _square_root(covariance) @ normals
        drawn_first = drawn[:size]
        drawn_last = drawn[size:]
        # Matheron's rule: for a joint draw (u', v'), v' + Σ_vu Σ_uu⁻¹ (u − u') is a draw of v given u.
        if first is None:
            if last is None:
                return drawn_first, drawn_last
            shift = covariance[:size, size:] @ torch.linalg.solve(covariance[size:, size:], last - drawn_last)
            return drawn_first + shift, last
        if last is None:
            shift = covariance[size:, :size] @ torch.linalg.solve(covariance[:size, :size], first - drawn_first)
            return first, drawn_last + shift
        return first, last

    def bridge(self, first: Tensor, last: Tensor, normals: Tensor) -> Tensor:
        """A path of T + 1 latents from `first` to `last`, made of T standard normals [T, d].

        A walk, less t/T of where it ends, has the law of z ← z + (z_T − z)/R + √((R − 1)/R) · Σ^½ ε with R steps left.
        """
        steps = normals @ _square_root(self.sigma)
        walk = F.pad(steps.cumsum(0), (0, 0, 1, 0))  # [T + 1, d], from 0
        progress = torch.linspace(0, 1, len(walk), dtype=walk.dtype)[:, None]
        return first + walk + progress * (last - first - walk[-1])

    def law(self, place: int, count: int, known: Mapping[int, Tensor]) -> MultivariateNormal:
        """The distribution of the latent at `place` in a document of `count` sentences, given others by their places.

        A bridge between Gaussian ends is Gaussian, so an end that is not known needs no draw.
        """
        size = len(self.sigma)
        steps = max(count - 1, 1)

        # The joint Gaussian of the wanted latent and then the known ones. With τ = t/T, z_t is (1 − τ) z₀ + τ z_T plus
        # a bridge from 0 to 0, whose covariance between two times is T (min(τ, τ') − τ τ') Σ.
        times = torch.tensor([place, *known], dtype=torch.float64) / steps
        from_ends = torch.kron(torch.stack([1 - times, times], dim=1), torch.eye(size, dtype=torch.float64))
        between_times = steps * (times.minimum(times[:, None]) - times.outer(times))
        mean = from_ends @ self.ends_mean
        covariance = from_ends @ self.ends_covariance @ from_ends.T + torch.kron(between_times, self.sigma.contiguous())

        # Given the known u, the wanted v has mean μ_v + K (u − μ_u) and covariance Σ_vv − K Σ_uv, with K = Σ_vu Σ_uu⁻¹.
        gain = torch.linalg.solve(covariance[size:, size:], covariance[size:, :size]).T
        observed = mean.new_zeros(0)
        if known:
            observed = torch.cat([latent.double() for latent in known.values()])
        new_mean = mean[:size] + gain @ (observed - mean[size:])
        new_covariance = covariance[:size, :size] - gain @ covariance[size:, :size]
        return MultivariateNormal(new_mean, (new_covariance + new_covariance.T) / 2)  # Rounding leaves it asymmetric.

    def jumps(self, latents: Tensor) -> Tensor:
        """e_tᵀ Σ⁻¹ e_t for each step, scaled so that their mean is the coherence score. It needs three sentences.

        That score is Σ_t e_tᵀ Σ⁻¹ e_t / ((T − 1) d), after BBScore (arXiv 2312.16893 and 2405.17764).
        """
        errors = innovations(latents.double().cpu())
        steps, size = errors.shape
        squared_lengths = (errors * torch.linalg.solve(self.sigma, errors.T).T).sum(1)
        return squared_lengths * steps / ((steps - 1) * size)
