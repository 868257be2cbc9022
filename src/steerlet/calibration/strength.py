"""What weight 1 means: the strongest setting of a guide that stays within a budget of damage.

The guide is first scaled to the most KL from the plain LM that is allowed. It is then weakened until what it writes
for validation prompts is fluent, beside plain text from the same random numbers. That must hold under two samplers:
the LM's default, where loops show, and a wide one, where unlikely tokens do.

What an instruction asks for is no damage: French is unlikely after an English request. So a guide that stands in for
one also has that instruction's own KL to spend, and its text is judged beside the instructed LM's, by that LM.
"""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from steerlet.errors import require_at_least
from steerlet.generation.chain import chained
from steerlet.generation.contract import Batch, Start, Weighted, has
from steerlet.generation.diversity import dist
from steerlet.generation.generator import with_sampling
from steerlet.generation.loop import decode
from steerlet.generation.options import Options
from steerlet.generation.pool import Text
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, log_likelihoods, next_log_probs

#: The most KL(guided ‖ plain), in nats a token. A chat model is far surer of its next token than a base LM is.
MostKl = float | Literal["auto"]
_KL_IN_A_CHAT, _KL_IN_PLAIN_TEXT = 0.3, 1.0
MOST_PERPLEXITY_RATIO, MOST_ADDED_REPETITION = 1.5, 0.1
PROMPTS, _MOST_COPIES = 64, 4
KL_TEXTS, KL_TOKENS = 16, 24
_SCALES = [2 ** (-step / 2) for step in range(17)]
_KL_TOLERANCE, _MOST_KL_TRIALS = 0.05, 12

#: A guide at a signed scale
GuideAt = Callable[[float], Any]
#: None stands for the reference: the LM under the instruction, if there is one.
Guides = Sequence[Any] | None


def kl_divergence(log_q: Tensor, log_p: Tensor) -> float:
    """KL(q ‖ p), as a mean over rows."""
    return float((log_q.exp() * (log_q - log_p)).sum(-1).mean())


def most_kl(given: MostKl, is_chat: bool) -> float:
    if given == "auto":
        return _KL_IN_A_CHAT if is_chat else _KL_IN_PLAIN_TEXT
    require_at_least(1e-4, "model", kl=given)
    return given


def _upper_estimate(values: Tensor) -> float:
    """Their mean, and one standard error."""
    return float(values.mean() + values.std() / len(values) ** 0.5)


@dataclass(frozen=True)
class Fluency:
    """For each text: the plain LM's `loss` in nats, its `tokens`, and as `repetition` the share of bigrams repeated."""

    loss: Tensor
    tokens: Tensor
    repetition: Tensor

    @property
    def _loss_per_token(self) -> Tensor:
        """Its mean is that over all tokens, and its spread gives the error of that ratio."""
        mean = self.loss.sum() / self.tokens.sum()
        return mean + (self.loss - mean * self.tokens) / self.tokens.mean()

    def is_within_budget_of(self, plain: "Fluency") -> bool:
        """With a standard error to spare, so that the budget also holds on texts that were not tried."""
        added_loss = self._loss_per_token - plain._loss_per_token
        added_repetition = self.repetition - plain.repetition
        return (
            _upper_estimate(added_loss) <= math.log(MOST_PERPLEXITY_RATIO)
            and _upper_estimate(added_repetition) <= MOST_ADDED_REPETITION
        )


class Budget:
    """Trials of guides on one LM's validation prompts. A trial writes about `rows` texts of up to `tokens` each.

    `instructed` are the same prompts with the instruction that the guide stands in for.
    """

    def __init__(
        self,
        lm: FrozenLM,
        prompts: Sequence[Prompt],
        tokens: int,
        kl: MostKl,
        rows: int = PROMPTS,
        instructed: Sequence[Prompt] = (),
    ) -> None:
        is_chat = any(prompt.is_chat for prompt in prompts)
        self.lm, self.prompts, self._kl = lm.for_chat if is_chat else lm, prompts[:rows], most_kl(kl, is_chat)
        self.contexts = [prompt.context(lm.tokens) for prompt in self.prompts]
        self.references = [prompt.context(lm.tokens) for prompt in instructed[:rows]] or self.contexts
        self.tokens = max(min(tokens, (lm.limit or sys.maxsize) - max(map(len, self.contexts + self.references))), 1)
        self.copies = max(min(rows // len(self.prompts), _MOST_COPIES), 1 + (len(self.prompts) == 1))
        self.samplers = [with_sampling(lm, [], Options()), Options(top_k=0, top_p=0.9)]

    def _start(self, guides: Sequence[Any]) -> Start:
        for guide in (guide for guide in guides if has(guide, "attach")):
            guide.attach(self.lm, self.samplers[0])
        return chained(list(map(Weighted, guides)))

    def _decode(self, guides: Guides, rows: Sequence[int], copies: int, tokens: int, sampler: Options) -> Tensor:
        keys = [[("calibration", row, copy) for copy in range(copies)] for row in rows]
        contexts = [(self.references if guides is None else self.contexts)[row] for row in rows]
        batch = Batch(self.lm, contexts, keys, tokens, [self.prompts[row] for row in rows])
        return decode(batch, sampler.sampling(), self._start(guides or []), for_users=True)

    def replies(self, guides: Guides, rows: Sequence[int], tokens: int) -> list[Reply]:
        """One for each of those prompts, by the LM's default sampler."""
        written = self._decode(guides, rows, 1, min(tokens, self.tokens), self.samplers[0])[:, 0].tolist()
        return [Reply(self.contexts[row], Text.of(ids, self.lm).ids) for row, ids in zip(rows, written, strict=True)]

    def _log_probs(self, replies: Sequence[Reply]) -> Tensor:
        with self.lm.running():
            return next_log_probs(self.lm, replies)

    def _short_replies(self, guides: Guides) -> list[Reply]:
        written = self.replies(guides, range(min(len(self.prompts), KL_TEXTS)), KL_TOKENS)
        return [Reply(reply.context, reply.ids or [0]) for reply in written]

    @cached_property
    def _plain_replies(self) -> tuple[list[Reply], Tensor]:
        """A few, with the LM's log-probabilities before each of their tokens."""
        return (replies := self._short_replies([])), self._log_probs(replies)

    @cached_property
    def kl(self) -> float:
        """The most that is allowed. An instruction's own is KL(instructed ‖ plain), along the instructed replies."""
        if self.references is self.contexts:
            return self._kl
        replies = self._short_replies(None)
        told = [Reply(context, reply.ids) for context, reply in zip(self.references, replies, strict=False)]
        return self._kl + kl_divergence(self._log_probs(told), self._log_probs(replies))

    def kl_of(self, guide: Any) -> float:
        """KL(guided ‖ plain), in nats a token, along plain replies. The guide has a linear guide's `hook`."""
        replies, log_p = self._plain_replies
        with guide.hook(self.lm.model):
            return kl_divergence(self._log_probs(replies), log_p)

    def scale_at_kl(self, guide_at: GuideAt, signs: Sequence[int], tolerance: float = _KL_TOLERANCE) -> float:
        """The scale at which its KL, as a mean over `signs`, is the most that is allowed. It is 0 if it has none.

        KL grows as the scale's square at first, and more slowly later, so these steps close in from one side.
        """
        scale = 1.0
        for _ in range(_MOST_KL_TRIALS):
            if not (kl := sum(self.kl_of(guide_at(sign * scale)) for sign in signs) / len(signs)) > 1e-9:
                return 0.0
            scale *= (step := min((self.kl / kl) ** 0.5, 16))
            if abs(math.log(step)) <= tolerance:
                break
        return scale

    def _fluency(self, guides: Guides, sampler: Options) -> Fluency:
        written = (
            self._decode(guides, range(len(self.prompts)), self.copies, self.tokens, sampler).flatten(0, 1).tolist()
        )
        texts, losses = [Text.of(ids, self.lm) for ids in written], []
        replies = [
            Reply(self.references[row // self.copies], ids[: len(text.ids) + text.ended])
            for row, (ids, text) in enumerate(zip(written, texts, strict=True))
        ]
        with self.lm.running():
            for some in (replies[start : start + KL_TEXTS] for start in range(0, len(replies), KL_TEXTS)):
                losses.append(-log_likelihoods(self.lm, some).cpu())
        lengths = torch.tensor([float(len(reply.ids)) for reply in replies])
        return Fluency(torch.cat(losses), lengths, torch.tensor([1 - dist(text.ids, 2) for text in texts]))

    @cached_property
    def _plain_fluency(self) -> list[Fluency]:
        return [self._fluency(None, sampler) for sampler in self.samplers]

    def damage_of(self, guide: Any) -> dict[str, float]:
        """What the budget limits, under the LM's default sampler."""
        own, plain = (self._fluency(guides, self.samplers[0]) for guides in ([guide], None))
        return {
            "kl": self.kl_of(guide),
            "perplexity_ratio": float(
                (own.loss.sum() / own.tokens.sum() - plain.loss.sum() / plain.tokens.sum()).exp()
            ),
            "added_repetition": float((own.repetition - plain.repetition).mean()),
        }

    def allows(self, guide: Any) -> bool:
        pairs = zip(self.samplers, self._plain_fluency, strict=True)
        return all(self._fluency([guide], sampler).is_within_budget_of(plain) for sampler, plain in pairs)

    def fluent_scale(self, guide_at: GuideAt, signs: Sequence[int], most: float) -> float:
        """The largest scale up to `most` at which the text is fluent, for all of `signs`. It is 0 if there is none."""
        if not most:
            return 0.0
        for share in _SCALES:
            if all(self.allows(guide_at(sign * most * share)) for sign in signs):
                return most * share
        return 0.0

    def strongest(self, guide_at: GuideAt, signs: Sequence[int] = (1, -1), most: float = math.inf) -> float:
        """The scale that is weight 1, for all of `signs`."""
        return self.fluent_scale(guide_at, signs, min(self.scale_at_kl(guide_at, signs), most))
