"""The `value` recipe: an adapter that learns from any reward."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback

from steerlet.api.assembly import reward_scorer
from steerlet.calibration.strength import PROMPTS, MostKl, StrengthBudget, most_kl
from steerlet.callbacks.sampler import sampler_among
from steerlet.datamodules.chats import Room
from steerlet.datamodules.prompts import PromptDataModule
from steerlet.errors import UserError
from steerlet.generation.contract import Weighted
from steerlet.guide_base.spelling import spelled
from steerlet.guides.adapter import Adapter
from steerlet.guides.value.rewards import Reward
from steerlet.keys import digest
from steerlet.lightning_modules.adapter import AdapterModule
from steerlet.lightning_modules.objectives.base import Objective
from steerlet.lightning_modules.objectives.score import RewardObjective
from steerlet.locations import without_path

if TYPE_CHECKING:
    Scorer = Any
else:
    Scorer = str  # What the command line takes

#: Fluency is tried on texts so many times a rollout's length, as loops show only in longer text than was learned from.
_LENGTHS_OF_A_ROLLOUT = 2.4


class ValueModule(AdapterModule):
    """Trains an adapter to raise a reward, by the `RewardObjective` objective."""

    recipe = "value"
    default_lr = 2e-3

    def __init__(
        self,
        reward: Scorer | None = None,
        against: Scorer | None = None,
        rank: int = 16,
        kl: MostKl | None = "auto",
        shares: bool | None = None,
        discount: float = 0.8,
        **kwargs: Any,
    ) -> None:
        """The reward, and the adapter that learns from it.

        Args:
            reward: What to steer toward, as `generate --guide` spells it: DIR:LABEL for a head, an energy, a word
                list, MODEL[:LABEL] for a Hugging Face classifier or reward model, or package.module:function.
            against: Another such guide, whose score is subtracted. Weight −1 then learns to steer toward that one.
            rank: Of the adapter.
            kl: Weight 1 has at most this KL from the LM, in nats a token, and less if that would ruin the text. `auto`
                is 0.3 in a chat, and otherwise 1. With null it keeps the reward's own scale.
            shares: Score every prefix, to give each token its share of the reward. By default, for heads, word lists,
                classifiers and energies that know prefixes.
            discount: A token is credited with the share of each later one, times this for each step between them.
        """
        if reward is None:
            raise UserError("a value guide needs a reward, as in --model.reward runs/mood:positive.")
        if not 0 <= discount <= 1:
            raise UserError(f"model.discount is {discount}, but must be from 0 to 1.")
        super().__init__(**kwargs)
        self.asked_kl = kl
        self.shares = shares
        self.discount = discount
        self.signed_rewards = [(reward, 1)]
        names = [without_path(spelled(reward))]
        if against is not None:
            self.signed_rewards.append((against, -1))
            names.append(f"less {without_path(spelled(against))}")
        self.add_adapter(rank, names)

    @cached_property
    def reward(self) -> Reward:
        """`model.reward`, less `model.against`. Their models are loaded when first needed."""
        scorers = []
        for choice, sign in self.signed_rewards:
            scorer = reward_scorer(choice, self.lm, self.trust_remote_code)
            scorers.append(Weighted(scorer.guide, sign * scorer.weight))
        return Reward(scorers, self.shares, self.discount)

    def build_objective(self) -> Objective:
        signs = [sign for _, sign in self.signed_rewards]
        return RewardObjective(self, self.reward, is_normalised=self.kl_budget is not None, signs=signs)

    def task_of(self, data: PromptDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:  # type: ignore[override]
        data.room = Room(sampler_among(callbacks).tokens, "--rollouts.tokens")
        return super().task_of(data, callbacks)

    def build(self, chat: bool = False, **_: Any) -> None:
        super().build(chat)
        if self.asked_kl is not None:
            self.kl_budget = most_kl(self.asked_kl, chat)

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "reward": digest(self.reward.fingerprint)}

    def strongest_within_recipe_budget(self, adapter: Adapter, most: float) -> float:
        """The largest strength up to `most` that keeps to `model.kl` and is fluent. Nonsense may earn a reward."""
        if self.kl_budget is None:
            return most
        tokens = round(_LENGTHS_OF_A_ROLLOUT * self.sampler.tokens)
        budget = StrengthBudget(self.running_lm, self.shown_prompts(PROMPTS), tokens, self.kl_budget)
        return budget.strongest(adapter.times, self.objective.signs, most)
