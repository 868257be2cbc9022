"""Learning from a score s, toward π ∝ p · exp s.

KL(q ‖ π) = KL(q ‖ p) − E_q[s] + log Z. The first term is taken exactly at each token of the adapter's samples. The
second has the gradient −E_q[advantage · ∇ log q], so every sample teaches, and not only the best of a pool.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from steerlet.callbacks.sampler import ScoredReply
from steerlet.datamodules.loaders import Batch as Examples
from steerlet.errors import DataError
from steerlet.generation.prompts import Prompt
from steerlet.guides.adapter import Adapter
from steerlet.guides.distil.learning import reverse_divergence, sampled_nats
from steerlet.guides.value.rewards import Reward
from steerlet.lightning_modules.objectives.base import Losses, Objective, Samples, Student
from steerlet.lightning_modules.objectives.teacher import Teacher, share_kept
from steerlet.lm.replies import Reply, reply_log_probs, summed_by_reply, tokens_of
from steerlet.models.settings import Sampling
from steerlet.replies.rollouts import Rollouts

#: The advantages of rare tokens are mostly noise, and raising those tokens costs the most fluency.
_AMONG_LIKELY_TOKENS = Sampling(top_k=50)
_MOST_ADVANTAGE = 8.0
_MOST_IMPORTANCE_WEIGHT = 5.0
#: A rare reward, such as a word list's, may be the same for a few batches.
_PROMPTS_UNTIL_CONSTANT = 256
_CONSTANT = (
    "the reward was the same for all the rollouts of each of {:,} {}prompts, so there is nothing to learn. Give one "
    "that depends on the continuation. For a rare one, give prompts that lead to it or raise --rollouts.count."
)


class Score(Objective):
    """A sample's scores are its reward, and then each token's advantage.

    Attributes:
        is_normalised: Each batch's advantages are scaled to a mean square of 1, so a reward's units do not matter.
        teacher: One that resamples by this reward. p is then its next-token distribution, under its sampler.
    """

    def __init__(
        self,
        student: Student,
        reward: Reward,
        is_normalised: bool = False,
        signs: Sequence[int] = (1,),
        teacher: Teacher | None = None,
    ) -> None:
        super().__init__(student)
        self.reward = reward
        self.is_normalised = is_normalised
        self.signs = signs
        self.teacher = teacher
        self.sampling = _AMONG_LIKELY_TOKENS if is_normalised else Sampling()
        if teacher:
            self.sampling = teacher.generator.resampler.sampling
        self.plain_samples: dict[tuple[int, ...], Samples] = {}
        #: How many prompts there have been, until the rewards of one differ
        self.unvaried_prompts: int | None = 0

    def _scored(self, prompts: list[Prompt], groups: list[list[Reply]]) -> Samples:
        if self.teacher:
            prompts = [self.teacher.told(prompt) for prompt in prompts]
        lm = self.student.reading_lm
        with lm.running():
            earned = self.reward.of(Rollouts.of(lm, prompts, groups))
        samples = []
        for group, rewards, advantages in zip(groups, earned.rewards.tolist(), earned.advantages.tolist(), strict=True):
            rows = zip(group, rewards, advantages, strict=True)
            samples.append([ScoredReply(reply, [reward, *each[: len(reply.ids)]]) for reply, reward, each in rows])
        return samples

    def _rollouts(self, examples: Examples, guide: Adapter | None) -> Samples:
        sampler = self.student.sampler
        lm = self.student.writing_lm
        contexts = [prompt.context(lm.tokens) for prompt in examples["prompts"]]
        groups = sampler.write(lm, contexts, sampler.keys(examples, sampler.count), guide, self.sampling)
        return self._scored(examples["prompts"], groups)

    def training_samples(self, examples: Examples, weight: float) -> Samples:
        guide = None if self.student.sampler.server else self.student.guide_as_it_is(weight)
        return self._rollouts(examples, guide)

    def held_out_samples(self, examples: Examples, weight: float) -> Samples:
        """The adapter's rollouts, then the plain LM's from the same random numbers, and last a teacher's one text."""
        name = tuple(examples["ids"])
        if name not in self.plain_samples:
            others = self._rollouts(examples, None)
            if self.teacher:
                taught = self.teacher.replies(examples, self.student.sampler, is_held_out=True)
                scored = self._scored(examples["prompts"], [[reply] for reply in taught])
                others = [plain + of_teacher for plain, of_teacher in zip(others, scored, strict=True)]
            self.plain_samples[name] = others
        own = self._rollouts(examples, self.student.guide_as_it_is(weight))
        return [steered + others for steered, others in zip(own, self.plain_samples[name], strict=True)]

    def _log_probs(self, prompts: list[Prompt], samples: Samples, weight: float) -> tuple[Tensor, Tensor]:
        """log p and log q [tokens, vocabulary], along all the samples."""
        lm = self.student.reading_lm
        groups = [[scored.reply for scored in group] for group in samples]
        replies = [reply for group in groups for reply in group]
        if self.teacher and self.teacher.steers:
            log_p = self.teacher.log_probs(prompts, groups)
        else:
            with lm.running():
                log_p = reply_log_probs(lm, replies, len(groups[0]))
        with self.student.adapted(weight):
            return log_p, reply_log_probs(lm, replies, len(groups[0]))

    def _refuse_a_constant_reward(self, rewards: Tensor) -> None:
        """`rewards` are [prompts, copies]. A teacher's may be constant, as its other guides may still teach."""
        if self.teacher or self.unvaried_prompts is None:
            return
        varies = rewards.diff().any(1).float()
        if self.student.mean_over_ranks(varies.sum(), varies.new_ones(())):
            self.unvaried_prompts = None
            return
        self.unvaried_prompts += len(rewards)
        if self.unvaried_prompts >= _PROMPTS_UNTIL_CONSTANT:
            raise DataError(_CONSTANT.format(self.unvaried_prompts, ""))

    def losses(self, batch: Examples, weight: float) -> Losses:
        samples: Samples = batch["samples"]
        device = self.student.reading_lm.device
        rewards = torch.tensor([[scored.scores[0] for scored in group] for group in samples], device=device)
        self._refuse_a_constant_reward(rewards)

        every = [scored for group in samples for scored in group]
        advantages = weight * torch.tensor([value for scored in every for value in scored.scores[1:]], device=device)
        if self.is_normalised:
            count = advantages.new_tensor(len(advantages))
            advantages /= self.student.mean_over_ranks(advantages.square().sum(), count).sqrt().clamp(min=1e-30)
        advantages = advantages.clamp(-_MOST_ADVANTAGE, _MOST_ADVANTAGE)

        log_p, log_q = self._log_probs(batch["prompts"], samples, weight)
        tokens = tokens_of([scored.reply for scored in every], device)
        nats = sampled_nats(log_q, tokens, self.sampling)
        if self.student.sampler.server:  # The plain LM wrote them, so each token counts by q / p.
            ratios = (sampled_nats(log_p, tokens, self.sampling) - nats.detach()).exp()
            advantages *= ratios.clamp(max=_MOST_IMPORTANCE_WEIGHT)
        # Its value is 0, and its gradient that of −E_q[s].
        loss = self.per_token(advantages * (nats - nats.detach()))
        kl = self.per_token(reverse_divergence(log_p, log_q))
        return Losses(loss, len(nats), kl, {"reward": rewards.mean()})

    def held_out_values(self, batch: Examples, weight: float) -> Tensor:
        """For a rollout on average: its KL, its tokens, and the reward of the adapter, the plain LM and the teacher.

        The last column says whether the plain LM's rewards differ.
        """
        count = self.student.sampler.count
        own = [group[:count] for group in batch["samples"]]
        replies = [scored.reply for group in own for scored in group]
        kl = reverse_divergence(*self._log_probs(batch["prompts"], own, weight))
        columns = [summed_by_reply(values, replies).view(-1, count).mean(1) for values in (kl, torch.ones_like(kl))]
        rewards = kl.new_tensor([[scored.scores[0] for scored in group] for group in batch["samples"]])
        plain = rewards[:, count : 2 * count]
        columns += [rewards[:, :count].mean(1), plain.mean(1), rewards[:, -1], plain.diff().any(1).float()]
        return torch.stack(columns, 1)

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """The loss is KL(q ‖ π) less log Z, a token. Under a budget of KL, it is minus the reward."""
        kl, tokens, steered, plain, taught, _ = values.T
        metrics = {"loss": -steered.mean() if self.is_normalised else (kl - steered).sum() / tokens.sum()}
        metrics["reward"] = plain.mean()
        metrics["steered_reward"] = steered.mean()
        metrics["kl"] = kl.sum() / tokens.sum()
        if self.teacher:
            metrics["loss_plain"] = -plain.sum() / tokens.sum()
            metrics.update(share_kept(steered - plain, taught - plain))
        return metrics

    def check(self, values: Tensor) -> None:
        if not (self.teacher or values[:, -1].any()):
            raise DataError(_CONSTANT.format(len(values), "validation "))
