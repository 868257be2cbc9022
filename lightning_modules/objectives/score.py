"""Learning from a score s: the adapted LM q moves toward π = p · exp s / Z, where p is the plain LM.

    KL(q ‖ π) = KL(q ‖ p) − E_q[s] + log Z

The first term is taken exactly at each token of the adapter's samples. The second has the policy gradient
−E_q[advantage · ∇ log q], so every sample teaches, and not only the best of a pool. The third is a constant.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from steerlet.callbacks.sampler import ScoredReply
from steerlet.datamodules.loaders import ExampleBatch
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
#: These two caps keep a single token from deciding a step.
_MOST_ADVANTAGE = 8.0
_MOST_IMPORTANCE_WEIGHT = 5.0
#: It spares a division by 0, where all of a batch's advantages are 0.
_LEAST_SCALE = 1e-30
#: A rare reward, such as a word list's, may be the same for a few batches.
_PROMPTS_UNTIL_CONSTANT = 256
_CONSTANT = (
    "the reward was the same for all the rollouts of each of {:,} {}prompts, so there is nothing to learn. Give one "
    "that depends on the continuation. For a rare one, give prompts that lead to it or raise --rollouts.count."
)


class _LogProbs(NamedTuple):
    """Two next-token distributions along the same replies, each [tokens, vocabulary]."""

    log_p: Tensor
    log_q: Tensor


class _Columns(NamedTuple):
    """The columns of `Score.held_out_values`, each [prompts]. The first four are means over a prompt's rollouts.

    Attributes:
        kl, tokens: Of a rollout of the adapter: KL(q ‖ p) summed along it, and its length.
        teacher_reward: That of the teacher's text. It means nothing where there is no teacher.
        varies: 1 if the rewards of the plain LM's rollouts differ, and otherwise 0.
    """

    kl: Tensor
    tokens: Tensor
    steered_reward: Tensor
    plain_reward: Tensor
    teacher_reward: Tensor
    varies: Tensor


def _scored_reply(reply: Reply, reward: float, advantages: list[float]) -> ScoredReply:
    """A rollout whose scores are its reward, and then each token's advantage. `advantages` may be padded."""
    return ScoredReply(reply, [reward, *advantages[: len(reply.ids)]])


def _rewards(samples: Samples, device: torch.device) -> Tensor:
    """The rewards that `_scored_reply` noted, [prompts, rollouts]."""
    rows = []
    for group in samples:
        rows.append([sample.scores[0] for sample in group])
    return torch.tensor(rows, device=device)


def _advantages(samples: Samples, device: torch.device) -> Tensor:
    """The advantages that `_scored_reply` noted, [tokens], rollout after rollout."""
    advantages: list[float] = []
    for group in samples:
        for sample in group:
            advantages += sample.scores[1:]
    return torch.tensor(advantages, device=device)


def _all_replies(samples: Samples) -> list[Reply]:
    replies = []
    for group in samples:
        replies += [sample.reply for sample in group]
    return replies


def _varies(rewards: Tensor) -> Tensor:
    """[prompts]: 1 where a prompt's `rewards` [prompts, rollouts] are not all equal, and otherwise 0."""
    return rewards.diff().any(1).float()


class RewardObjective(Objective):
    """The objective of raising a reward, by a policy gradient on the adapter's rollouts with a KL from the plain LM.

    Attributes:
        is_normalised: Each batch's advantages are scaled to a mean square of 1, so a reward's units do not matter.
        teacher: A teacher that resamples by this reward. p is then its next-token distribution, under its sampler.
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
        if teacher:
            self.sampling = teacher.sampling
        elif is_normalised:
            self.sampling = _AMONG_LIKELY_TOKENS
        else:
            self.sampling = Sampling()
        #: The `_baselines` of each held-out batch, by its examples' ids
        self.baselines: dict[tuple[int, ...], Samples] = {}
        #: How many training prompts have had equal rewards for all their rollouts. It is None once one has not.
        self.unvaried_prompts: int | None = 0

    def _scored(self, prompts: list[Prompt], groups: list[list[Reply]]) -> Samples:
        """Each prompt's group of replies, with their rewards and advantages."""
        if self.teacher:
            prompts = [self.teacher.prompt_for(prompt) for prompt in prompts]
        lm = self.student.reading_lm
        with lm.running():
            earned = self.reward.of(Rollouts.of(lm, prompts, groups))
        samples = []
        for group, rewards, advantages in zip(groups, earned.rewards.tolist(), earned.advantages.tolist(), strict=True):
            samples.append(list(map(_scored_reply, group, rewards, advantages)))
        return samples

    def _rollouts(self, examples: ExampleBatch, adapter: Adapter | None) -> Samples:
        """Each example's scored rollouts, under the adapter or else from the plain LM."""
        sampler = self.student.sampler
        lm = self.student.writing_lm
        contexts = [prompt.context(lm.tokens) for prompt in examples["prompts"]]
        keys = sampler.keys(examples, sampler.count)
        groups = sampler.write(lm, contexts, keys, adapter, self.sampling)
        return self._scored(examples["prompts"], groups)

    def training_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        if self.student.sampler.server:  # A server runs only the plain LM.
            return self._rollouts(examples, None)
        return self._rollouts(examples, self.student.current_adapter(weight))

    def _baselines(self, examples: ExampleBatch) -> Samples:
        """What the adapter is compared with: the plain LM's rollouts, and then one text of the teacher, if any."""
        samples = self._rollouts(examples, None)
        if not self.teacher:
            return samples
        replies = self.teacher.replies(examples, self.student.sampler, is_held_out=True)
        teacher_samples = self._scored(examples["prompts"], [[reply] for reply in replies])
        return [plain + taught for plain, taught in zip(samples, teacher_samples, strict=True)]

    def held_out_samples(self, examples: ExampleBatch, weight: float) -> Samples:
        """The adapter's rollouts, then the plain LM's from the same random numbers, and last a teacher's one text."""
        ids = tuple(examples["ids"])
        if ids not in self.baselines:
            self.baselines[ids] = self._baselines(examples)
        samples = self._rollouts(examples, self.student.current_adapter(weight))
        return [steered + baselines for steered, baselines in zip(samples, self.baselines[ids], strict=True)]

    def _log_probs(self, prompts: list[Prompt], samples: Samples, weight: float) -> _LogProbs:
        """log p and log q along all the samples."""
        lm = self.student.reading_lm
        replies = _all_replies(samples)
        copies = len(samples[0])
        if self.teacher and self.teacher.steers:
            groups = [_all_replies([group]) for group in samples]
            log_p = self.teacher.log_probs(prompts, groups)
        else:
            with lm.running():
                log_p = reply_log_probs(lm, replies, copies)
        with self.student.adapted(weight):
            log_q = reply_log_probs(lm, replies, copies)
        return _LogProbs(log_p, log_q)

    def _refuse_a_constant_reward(self, rewards: Tensor) -> None:
        """Stop a run whose `rewards` [prompts, rollouts] have never differed within a prompt.

        A teacher's reward may be constant, as its other guides may still teach.
        """
        if self.teacher or self.unvaried_prompts is None:
            return
        varies = _varies(rewards)
        if self.student.mean_over_ranks(varies.sum(), varies.new_ones(())) > 0:
            self.unvaried_prompts = None
            return
        self.unvaried_prompts += len(rewards)
        if self.unvaried_prompts >= _PROMPTS_UNTIL_CONSTANT:
            raise DataError(_CONSTANT.format(self.unvaried_prompts, ""))

    def _scaled_advantages(self, samples: Samples, weight: float) -> Tensor:
        """Each token's advantage as the loss uses it, [tokens]. At weight −1 the adapter learns to lower the reward."""
        advantages = weight * _advantages(samples, self.student.reading_lm.device)
        if self.is_normalised:
            count = advantages.new_tensor(len(advantages))
            mean_square = self.student.mean_over_ranks(advantages.square().sum(), count)
            advantages /= mean_square.sqrt().clamp(min=_LEAST_SCALE)
        return advantages.clamp(-_MOST_ADVANTAGE, _MOST_ADVANTAGE)

    def losses(self, batch: ExampleBatch, weight: float) -> Losses:
        samples: Samples = batch["samples"]
        device = self.student.reading_lm.device
        rewards = _rewards(samples, device)
        self._refuse_a_constant_reward(rewards)
        advantages = self._scaled_advantages(samples, weight)  # [tokens]

        log_p, log_q = self._log_probs(batch["prompts"], samples, weight)
        tokens = tokens_of(_all_replies(samples), device)
        nats = sampled_nats(log_q, tokens, self.sampling)  # [tokens]: −log q
        if self.student.sampler.server:
            # The plain LM wrote these samples, so each token has the importance weight q / p.
            plain_nats = sampled_nats(log_p, tokens, self.sampling)
            importance_weights = (plain_nats - nats.detach()).exp()
            advantages *= importance_weights.clamp(max=_MOST_IMPORTANCE_WEIGHT)

        # The policy gradient: ∇ −E_q[s] = E_q[advantage · ∇ −log q] (REINFORCE; Williams, 1992).
        # Subtracting the detached copy keeps that gradient and makes the value 0, as it would log only noise.
        loss = self.per_token(advantages * (nats - nats.detach()))
        kl = self.per_token(reverse_divergence(log_p, log_q))  # KL(q ‖ p)
        return Losses(loss, len(nats), kl, {"reward": rewards.mean()})

    def held_out_values(self, batch: ExampleBatch, weight: float) -> Tensor:
        count = self.student.sampler.count
        steered_samples = [group[:count] for group in batch["samples"]]
        replies = _all_replies(steered_samples)
        log_p, log_q = self._log_probs(batch["prompts"], steered_samples, weight)
        kl = reverse_divergence(log_p, log_q)  # [tokens]

        def mean_of_a_rollout(token_values: Tensor) -> Tensor:
            return summed_by_reply(token_values, replies).view(-1, count).mean(1)

        rewards = _rewards(batch["samples"], kl.device)  # In the order of `held_out_samples`
        plain_rewards = rewards[:, count : 2 * count]
        columns = _Columns(
            kl=mean_of_a_rollout(kl),
            tokens=mean_of_a_rollout(torch.ones_like(kl)),
            steered_reward=rewards[:, :count].mean(1),
            plain_reward=plain_rewards.mean(1),
            teacher_reward=rewards[:, -1],
            varies=_varies(plain_rewards),
        )
        return torch.stack(columns, 1)

    def metrics(self, values: Tensor) -> dict[str, Tensor]:
        """`loss` is KL(q ‖ π) − log Z, in nats a token. Under a budget of KL, it is minus the mean reward."""
        columns = _Columns(*values.T)
        tokens = columns.tokens.sum()
        if self.is_normalised:
            loss = -columns.steered_reward.mean()
        else:
            loss = (columns.kl - columns.steered_reward).sum() / tokens
        metrics = {
            "loss": loss,
            "reward": columns.plain_reward.mean(),
            "steered_reward": columns.steered_reward.mean(),
            "kl": columns.kl.sum() / tokens,
        }
        if self.teacher:
            metrics["loss_plain"] = -columns.plain_reward.sum() / tokens
            student_gains = columns.steered_reward - columns.plain_reward
            teacher_gains = columns.teacher_reward - columns.plain_reward
            metrics.update(share_kept(student_gains, teacher_gains))
        return metrics

    def check(self, values: Tensor) -> None:
        if not self.teacher and not _Columns(*values.T).varies.any():
            raise DataError(_CONSTANT.format(len(values), "validation "))
