"""How much of a guide's effect is kept: 1 − KL(guided ‖ file) / KL(guided ‖ unguided), along held-out replies."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from steerlet.guide_base.linear import LinearGuide
from steerlet.lm.frozen import FrozenLM, sharing_weights
from steerlet.lm.replies import Reply, next_log_probs

_FIRST_TOKENS = "the first tokens of replies"
_LEAST_KL = 1e-7  # Below it, there is only fp32's rounding to compare.


class Steering(Protocol):
    """A live guide, or the changes that stand for one."""

    def hook(self, model: Any) -> AbstractContextManager[Any]: ...


@contextmanager
def steered(model: Any, steerings: Sequence[Steering]) -> Iterator[None]:
    with ExitStack() as hooks:
        for steering in steerings:
            hooks.enter_context(steering.hook(model))
        yield


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """[N], from two of [N, vocabulary]."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@dataclass(frozen=True)
class HeldOut:
    """Replies that the live guides wrote, by the kind of their prompts. N counts the tokens of them all."""

    replies: dict[str, list[Reply]]

    def log_probs(self, lm: FrozenLM, steerings: Sequence[Steering]) -> Tensor:
        """[N, vocabulary], before each token."""
        with torch.no_grad(), steered(lm.model, steerings):
            return torch.cat([next_log_probs(lm, some).cpu() for some in self.replies.values()])

    @torch.no_grad()
    def stock_log_probs(self, model: Any) -> Tensor:
        """The same for a plain `transformers` model, called as anyone would call it."""
        logits = []
        for some in self.replies.values():
            for reply in some:
                ids = torch.tensor([reply.context + reply.ids[:-1]], device=model.device)
                logits.append(model(input_ids=ids, use_cache=False).logits[0, -len(reply.ids) :].float().cpu())
        return torch.cat(logits).log_softmax(-1)

    def stock_log_probs_under(self, lm: FrozenLM, steerings: Sequence[Steering]) -> Tensor:
        """The same for the LM without our faster layers."""
        model = sharing_weights(lm.model)
        with steered(model, steerings):
            return self.stock_log_probs(model)

    def means(self, values: Tensor) -> dict[str, float]:
        """Of [N] values: for each kind of prompt, and for first tokens, which set a reply's course but are few."""
        lengths = [len(reply.ids) for some in self.replies.values() for reply in some]
        by_reply = iter(values.split(lengths))
        means = {}
        first_tokens = []
        for kind, some in self.replies.items():
            parts = [next(by_reply) for _ in some]
            means[kind] = float(torch.cat(parts).mean())
            first_tokens += [part[0] for part in parts]
        means[_FIRST_TOKENS] = float(torch.stack(first_tokens).mean())
        return means


class Kept(NamedTuple):
    """Shares of an effect: over all kinds of text alike, and on the kind, `where`, of which least is kept."""

    overall: float
    lowest: float
    where: str


@dataclass(frozen=True)
class Effect:
    """What some guides do to an LM. The KLs are in nats a token, by the kind of text.

    Attributes:
        guided: [N, vocabulary]: the log-probabilities that a file should give.
        size: KL(guided ‖ unguided).
        noise: The KL between two passes that differ only in how they round.
    """

    held_out: HeldOut
    guided: Tensor
    size: dict[str, float]
    noise: float

    @classmethod
    def of(
        cls, lm: FrozenLM, held_out: HeldOut, guides: Sequence[LinearGuide], beside: Sequence[Steering] = ()
    ) -> Self:
        """`beside` steer the LM with and without the guides."""
        guided = held_out.log_probs(lm, [*beside, *guides])
        unguided = held_out.log_probs(lm, beside)
        noise = 0.0
        if lm.model.dtype != torch.float32:
            # In 16 bits, rounding alone can pass a tenth of a weak guide's effect. A weight that is 2% larger
            # changes how a pass rounds, while its own KL is only 0.04% of the effect.
            nudged = [guide.times(1.02) for guide in guides]
            noise = float(_kl(guided, held_out.stock_log_probs_under(lm, [*beside, *nudged])).mean())
        return cls(held_out, guided, held_out.means(_kl(guided, unguided)), noise)

    @property
    def _mean_size(self) -> float:
        return sum(self.size.values()) / len(self.size) - self.noise

    @property
    def is_measurable(self) -> bool:
        return self._mean_size > max(_LEAST_KL, self.noise)

    def kept_by(self, log_probs: Tensor) -> Kept:
        if log_probs.isnan().any():
            return Kept(-torch.inf, -torch.inf, "every kind of text")
        lost = {}
        shares = {}
        for kind, kl in self.held_out.means(_kl(self.guided, log_probs)).items():
            lost[kind] = max(kl - self.noise, 0.0)
            # Where a guide does next to nothing, a share of that would make much of a harmless error.
            size = max(self.size[kind] - self.noise, self._mean_size / 2)
            shares[kind] = 1 - lost[kind] / size
        where = min(shares, key=shares.__getitem__)
        mean_lost = sum(lost.values()) / len(lost)
        return Kept(1 - mean_lost / self._mean_size, shares[where], where)
