"""What weight 1 means: the strongest setting of a guide that stays within a budget of damage.

The guide is first scaled to the most KL from the plain LM that is allowed. It is then weakened until what it writes
for validation prompts is fluent, beside plain text from the same random numbers. That must hold under two samplers:
the LM's default, where loops show, and a wide one, where unlikely tokens do.

What an instruction asks for is no damage: French is unlikely after an English request. So a guide that stands in for
one also has that instruction's own KL to spend, and its text is judged beside the instructed LM's, by that LM.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from steerlet.calibration.anchor import GuideAt, HookedGuide
from steerlet.errors import require_at_least
from steerlet.generation.contract import Batch
from steerlet.generation.diversity import dist
from steerlet.generation.generator import with_sampling
from steerlet.generation.options import Options
from steerlet.generation.pool import Text
from steerlet.generation.prompts import Prompt
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply, log_likelihoods, next_log_probs
from steerlet.replies.drawing import write_replies

#: The most KL(guided ‖ plain), in nats a token
MostKl = float | Literal["auto"]
#: What "auto" stands for. A chat model is far surer of its next token than a base LM is.
_KL_IN_A_CHAT = 0.3
_KL_IN_PLAIN_TEXT = 1.0

#: Text is fluent if its perplexity is at most so many times the reference's,
MOST_PERPLEXITY_RATIO = 1.5
#: and if its share of repeated bigrams is at most so much higher.
MOST_ADDED_REPETITION = 0.1
#: A trial of fluency writes about so many texts, with at most so many for one prompt.
PROMPTS = 64
_MOST_COPIES = 4
#: The shares of a guide's largest scale that are tried for fluency: from 1 down to 1/256, in steps of √2
_SHARES_TO_TRY = [2 ** (-step / 2) for step in range(17)]
_TEXTS_READ_AT_ONCE = 16

#: KL is measured along so many replies, of so many tokens.
KL_TEXTS = 16
KL_TOKENS = 24
#: The search for a KL's scale ends once a step changes the scale's logarithm by no more than this.
_KL_TOLERANCE = 0.05
_MOST_KL_TRIALS = 12
_LARGEST_STEP = 16
#: A guide with a KL below this does nothing.
_LEAST_KL = 1e-9

#: The guides that write a text. None stands for the reference: the LM under the instruction, if there is one.
Guides = Sequence[Any] | None


def kl_divergence(log_q: Tensor, log_p: Tensor) -> float:
    """KL(q ‖ p) = Σ q · log(q / p), as a mean over the rows of two [rows, vocabulary]."""
    return float((log_q.exp() * (log_q - log_p)).sum(-1).mean())


def most_kl(setting: MostKl, is_chat: bool) -> float:
    """The nats a token that the setting `model.kl` stands for."""
    if setting == "auto":
        return _KL_IN_A_CHAT if is_chat else _KL_IN_PLAIN_TEXT
    require_at_least(1e-4, "model", kl=setting)
    return setting


def _upper_estimate(values: Tensor) -> float:
    """The mean of the values, plus one standard error."""
    standard_error = values.std() / len(values) ** 0.5
    return float(values.mean() + standard_error)


@dataclass(frozen=True)
class Fluency:
    """How fluent some texts are. Each tensor is [texts].

    Attributes:
        loss: The plain LM's negative log-likelihood of a text, in nats.
        tokens: Its length.
        repetition: The share of its bigrams that are repeats.
    """

    loss: Tensor
    tokens: Tensor
    repetition: Tensor

    @property
    def mean_loss(self) -> Tensor:
        """The loss of a token, over all the texts. It is the logarithm of their perplexity."""
        return self.loss.sum() / self.tokens.sum()

    @property
    def _linearised_loss(self) -> Tensor:
        """[texts]: values whose mean is `mean_loss`, and whose spread gives its error, by the delta method."""
        mean = self.mean_loss
        return mean + (self.loss - mean * self.tokens) / self.tokens.mean()

    def is_within_budget_of(self, plain: "Fluency") -> bool:
        """Whether these texts are little less fluent than the `plain` ones, which had the same random numbers.

        It leaves a standard error to spare, so that the budget also holds on texts that were not tried.
        """
        added_loss = _upper_estimate(self._linearised_loss - plain._linearised_loss)
        added_repetition = _upper_estimate(self.repetition - plain.repetition)
        return added_loss <= math.log(MOST_PERPLEXITY_RATIO) and added_repetition <= MOST_ADDED_REPETITION


class _PlainReplies(NamedTuple):
    """Short replies of the plain LM, and its distribution [tokens, vocabulary] before each of their tokens."""

    replies: list[Reply]
    log_probs: Tensor


class StrengthBudget:
    """The KL and the fluency that a guide must keep to, and trials of guides against them on validation prompts.

    A trial writes about `rows` texts of up to `tokens` each. `instructed` are the same prompts with the instruction
    that the guide stands in for.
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
        self.lm = lm.for_chat if is_chat else lm
        self.prompts = prompts[:rows]
        self._kl = most_kl(kl, is_chat)

        self.contexts = [prompt.context(lm.tokens) for prompt in self.prompts]
        self.has_instruction = bool(instructed)
        self.reference_contexts = self.contexts
        if instructed:
            self.reference_contexts = [prompt.context(lm.tokens) for prompt in instructed[:rows]]

        longest_context = max(map(len, self.contexts + self.reference_contexts))
        room = (lm.limit or sys.maxsize) - longest_context
        self.tokens = max(min(tokens, room), 1)
        self.copies = min(rows // len(self.prompts), _MOST_COPIES)
        if len(self.prompts) == 1:  # A standard error needs two texts.
            self.copies = max(self.copies, 2)

        self.default_sampler = with_sampling(lm, [], Options())
        self.samplers = [self.default_sampler, Options(top_k=0, top_p=0.9)]

    def _write(
        self, guides: Guides, rows: Sequence[int], copies: int, tokens: int, sampler: Options
    ) -> list[list[Reply]]:
        """Replies [rows][copies] to the prompts at those rows. Every guide gets the same random numbers."""
        contexts = self.contexts
        if guides is None:
            contexts = self.reference_contexts
            guides = []
        keys = []
        for row in rows:
            keys.append([("calibration", row, copy) for copy in range(copies)])
        batch = Batch(self.lm, [contexts[row] for row in rows], keys, tokens, [self.prompts[row] for row in rows])
        return write_replies(batch, guides, sampler.sampling())

    def replies(self, guides: Guides, rows: Sequence[int], tokens: int) -> list[Reply]:
        """A reply to each of the prompts at those rows, by the LM's default sampler and without its stop token."""
        written = self._write(guides, rows, 1, min(tokens, self.tokens), self.default_sampler)
        replies = []
        for row, (reply,) in zip(rows, written, strict=True):
            replies.append(Reply(self.contexts[row], Text.of(reply.ids, self.lm).ids))
        return replies

    def _log_probs(self, replies: Sequence[Reply]) -> Tensor:
        """The LM's distribution before each token of the replies, [tokens, vocabulary]."""
        with self.lm.running():
            return next_log_probs(self.lm, replies)

    def _short_replies(self, guides: Guides) -> list[Reply]:
        """The replies along which a KL is measured."""
        rows = range(min(len(self.prompts), KL_TEXTS))
        replies = []
        for reply in self.replies(guides, rows, KL_TOKENS):
            if not reply.ids:  # Any token will do, since only the distribution before it is read.
                reply = Reply(reply.context, [0])
            replies.append(reply)
        return replies

    @cached_property
    def _plain(self) -> _PlainReplies:
        replies = self._short_replies([])
        return _PlainReplies(replies, self._log_probs(replies))

    @cached_property
    def kl(self) -> float:
        """The most KL that is allowed. An instruction adds KL(instructed ‖ plain), along the instructed replies."""
        if not self.has_instruction:
            return self._kl
        without_instruction = self._short_replies(None)
        with_instruction = []
        for row, reply in enumerate(without_instruction):
            with_instruction.append(Reply(self.reference_contexts[row], reply.ids))
        return self._kl + kl_divergence(self._log_probs(with_instruction), self._log_probs(without_instruction))

    def kl_of(self, guide: HookedGuide) -> float:
        """KL(guided ‖ plain), in nats a token, along plain replies."""
        plain = self._plain  # It may be computed now, which must not be under the hook.
        with guide.hook(self.lm.model):
            return kl_divergence(self._log_probs(plain.replies), plain.log_probs)

    def scale_at_kl(self, guide_at: GuideAt, signs: Sequence[int], tolerance: float = _KL_TOLERANCE) -> float:
        """The scale at which a guide's KL, as a mean over `signs`, is the most that is allowed. It is 0 if it has none.

        KL grows as the scale's square at first, and more slowly later, so these steps close in from one side.
        """
        scale = 1.0
        for _ in range(_MOST_KL_TRIALS):
            kls = [self.kl_of(guide_at(sign * scale)) for sign in signs]
            kl = sum(kls) / len(kls)
            if not kl > _LEAST_KL:  # A NaN ends the search too.
                return 0.0
            step = min((self.kl / kl) ** 0.5, _LARGEST_STEP)
            scale *= step
            if abs(math.log(step)) <= tolerance:
                break
        return scale

    def _losses(self, replies: list[Reply]) -> Tensor:
        """The plain LM's negative log-likelihood of each reply, [replies]."""
        losses = []
        with self.lm.running():
            for start in range(0, len(replies), _TEXTS_READ_AT_ONCE):
                losses.append(-log_likelihoods(self.lm, replies[start : start + _TEXTS_READ_AT_ONCE]).cpu())
        return torch.cat(losses)

    def _fluency(self, guides: Guides, sampler: Options) -> Fluency:
        """The fluency of what the guides write for all the prompts, as the reference judges it."""
        written = self._write(guides, range(len(self.prompts)), self.copies, self.tokens, sampler)
        replies = []
        repetitions = []
        for context, copies in zip(self.reference_contexts, written, strict=False):
            for reply in copies:
                text = Text.of(reply.ids, self.lm)
                replies.append(Reply(context, reply.ids))
                repetitions.append(1 - dist(text.ids, 2))
        lengths = [float(len(reply.ids)) for reply in replies]
        return Fluency(self._losses(replies), torch.tensor(lengths), torch.tensor(repetitions))

    @cached_property
    def _reference_fluencies(self) -> list[Fluency]:
        """The fluency of the reference's texts, under each of the samplers."""
        return [self._fluency(None, sampler) for sampler in self.samplers]

    def damage_of(self, guide: HookedGuide) -> dict[str, float]:
        """The three figures that the budget limits, for a guide under the LM's default sampler."""
        guided = self._fluency([guide], self.default_sampler)
        reference = self._fluency(None, self.default_sampler)
        return {
            "kl": self.kl_of(guide),
            "perplexity_ratio": float((guided.mean_loss - reference.mean_loss).exp()),
            "added_repetition": float((guided.repetition - reference.repetition).mean()),
        }

    def allows(self, guide: HookedGuide) -> bool:
        """Whether the guide's text is fluent under both samplers."""
        for sampler, reference in zip(self.samplers, self._reference_fluencies, strict=True):
            if not self._fluency([guide], sampler).is_within_budget_of(reference):
                return False
        return True

    def fluent_scale(self, guide_at: GuideAt, signs: Sequence[int], most: float) -> float:
        """The largest scale up to `most` at which the text is fluent, for all of `signs`. It is 0 if there is none."""
        if most == 0:
            return 0.0
        for share in _SHARES_TO_TRY:
            scale = most * share
            if all(self.allows(guide_at(sign * scale)) for sign in signs):
                return scale
        return 0.0

    def strongest(self, guide_at: GuideAt, signs: Sequence[int] = (1, -1), most: float = math.inf) -> float:
        """The scale that is weight 1: the largest up to `most` that keeps to the KL and is fluent, for all `signs`."""
        most = min(self.scale_at_kl(guide_at, signs), most)
        return self.fluent_scale(guide_at, signs, most)
