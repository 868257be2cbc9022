"""How much of a guide's effect is kept: 1 − KL(guided ‖ file) / KL(guided ‖ unguided), along held-out replies."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol, Self

import torch
from torch import Tensor

from steerlet.guide_base.linear import LinearGuide
from steerlet.lm.frozen import FrozenLM, sharing_weights
from steerlet.lm.replies import Reply, next_log_probs

#: The name of one more kind of text
_FIRST_TOKENS = "the first tokens of replies"
#: Below this KL, there is only fp32's rounding to compare.
_LEAST_KL = 1e-7
#: A weight that is 2% larger changes how a pass rounds, while its own KL is only 0.04% of the effect.
_NUDGE = 1.02


class SteersAModel(Protocol):
    """A live guide, or the changes that stand for one."""

    def hook(self, model: Any) -> AbstractContextManager[Any]: ...


@contextmanager
def steered(model: Any, steerings: Sequence[SteersAModel]) -> Iterator[None]:
    """Meanwhile, the model runs under all of them."""
    with ExitStack() as hooks:
        for steering in steerings:
            hooks.enter_context(steering.hook(model))
        yield


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """[N]: KL(p ‖ q), from two of [N, vocabulary]."""
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@dataclass(frozen=True)
class HeldOutReplies:
    """Replies that the live guides wrote, by the kind of their prompts. N counts the tokens of them all."""

    replies: dict[str, list[Reply]]

    @property
    def _all_replies(self) -> list[Reply]:
        return list(chain.from_iterable(self.replies.values()))

    def log_probs(self, lm: FrozenLM, steerings: Sequence[SteersAModel]) -> Tensor:
        """[N, vocabulary]: the steered LM's log-probabilities before each token."""
        with torch.no_grad(), steered(lm.model, steerings):
            return torch.cat([next_log_probs(lm, replies).cpu() for replies in self.replies.values()])

    @torch.no_grad()
    def stock_log_probs(self, model: Any) -> Tensor:
        """[N, vocabulary]: those of a plain `transformers` model, called as anyone would call it."""
        logits = []
        for reply in self._all_replies:
            ids = torch.tensor([reply.context + reply.ids[:-1]], device=model.device)
            at_every_position = model(input_ids=ids, use_cache=False).logits[0]
            logits.append(at_every_position[-len(reply.ids) :].float().cpu())
        return torch.cat(logits).log_softmax(-1)

    def stock_log_probs_under(self, lm: FrozenLM, steerings: Sequence[SteersAModel]) -> Tensor:
        """[N, vocabulary]: those of the steered LM, without our faster layers."""
        model = sharing_weights(lm.model)
        with steered(model, steerings):
            return self.stock_log_probs(model)

    def means(self, values: Tensor) -> dict[str, float]:
        """The means of [N] values for each kind of prompt, and for first tokens, which are few but set a course."""
        lengths = [len(reply.ids) for reply in self._all_replies]
        by_reply = iter(values.split(lengths))
        means = {}
        first_tokens = []
        for kind, replies in self.replies.items():
            of_kind = [next(by_reply) for _ in replies]
            means[kind] = float(torch.cat(of_kind).mean())
            first_tokens += [of_reply[0] for of_reply in of_kind]
        means[_FIRST_TOKENS] = float(torch.stack(first_tokens).mean())
        return means


class KeptShare(NamedTuple):
    """The share of an effect that a file keeps.

    Attributes:
        overall: Over all kinds of text alike.
        lowest: On the kind of which least is kept.
        where: The name of that kind.
    """

    overall: float
    lowest: float
    where: str


@dataclass(frozen=True)
class Effect:
    """What some guides do to an LM. The KLs are in nats a token.

    Attributes:
        guided: [N, vocabulary]: the log-probabilities that a file should give.
        size: KL(guided ‖ unguided), by the kind of text.
        noise: The KL between two passes that differ only in how they round.
    """

    held_out: HeldOutReplies
    guided: Tensor
    size: dict[str, float]
    noise: float

    @classmethod
    def of(
        cls, lm: FrozenLM, held_out: HeldOutReplies, guides: Sequence[LinearGuide], beside: Sequence[SteersAModel] = ()
    ) -> Self:
        """The effect of `guides`, where `beside` steer the LM both with and without them."""
        guided = held_out.log_probs(lm, [*beside, *guides])
        unguided = held_out.log_probs(lm, beside)
        noise = 0.0
        if lm.model.dtype != torch.float32:  # In 16 bits, rounding alone can pass a tenth of a weak guide's effect.
            nudged = [guide.times(_NUDGE) for guide in guides]
            rounded_otherwise = held_out.stock_log_probs_under(lm, [*beside, *nudged])
            noise = float(_kl(guided, rounded_otherwise).mean())
        return cls(held_out, guided, held_out.means(_kl(guided, unguided)), noise)

    @property
    def _mean_size(self) -> float:
        """The size over all kinds of text alike, without the noise."""
        return sum(self.size.values()) / len(self.size) - self.noise

    @property
    def is_measurable(self) -> bool:
        return self._mean_size > max(_LEAST_KL, self.noise)

    def kept_by(self, log_probs: Tensor) -> KeptShare:
        """The share of the effect that is kept by a file which gives those log-probabilities [N, vocabulary]."""
        if log_probs.isnan().any():
            return KeptShare(-torch.inf, -torch.inf, "every kind of text")
        lost = {}
        shares = {}
        for kind, kl in self.held_out.means(_kl(self.guided, log_probs)).items():
            lost[kind] = max(kl - self.noise, 0.0)
            # Where a guide does next to nothing, a share of that would make much of a harmless error.
            size = max(self.size[kind] - self.noise, self._mean_size / 2)
            shares[kind] = 1 - lost[kind] / size
        worst_kind = min(shares, key=lambda kind: shares[kind])
        mean_lost = sum(lost.values()) / len(lost)
        return KeptShare(1 - mean_lost / self._mean_size, shares[worst_kind], worst_kind)
