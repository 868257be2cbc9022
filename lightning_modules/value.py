"""A value guide. It only learns: the DataModule brings prompts, and a callback their rollouts and rewards."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from steerlet.api.assembly import reward_scorer
from steerlet.callbacks.rollouts import CONSTANT, RolloutSampler
from steerlet.console import notice
from steerlet.datamodules.chats import Room
from steerlet.errors import DataError, UserError, require_at_least
from steerlet.evaluation.held_out import HeldOut
from steerlet.generation.calibration import PROMPTS, Budget, MostKl, most_kl
from steerlet.generation.contract import Weighted
from steerlet.generation.prompts import Prompt
from steerlet.generation.spelling import spelled
from steerlet.guides.value.guide import Value, ValueSpec
from steerlet.guides.value.learning import ValueNetwork
from steerlet.guides.value.rewards import Reward
from steerlet.keys import digest
from steerlet.lightning_modules.base import FrozenLmModule
from steerlet.lm.loading import Model
from steerlet.models.settings import DEFAULT_LM

if TYPE_CHECKING:
    Scorer = Any
else:
    Scorer = str  # What the command line takes

_LENGTHS_OF_A_ROLLOUT = 2.4  # Loops show only in longer text than the guide learns from.
_TOTALS = ("gained", "variance", "squares", "tokens", "reward", "varies", "steered_reward")


class ValueModule(FrozenLmModule):
    default_lr = 3e-3
    brings = RolloutSampler

    def __init__(
        self,
        reward: Scorer | None = None,
        against: Scorer | None = None,
        lm: Model = DEFAULT_LM,
        rank: int = 16,
        kl: MostKl | None = "auto",
        shares: bool | None = None,
        discount: float = 0.8,
        caution: float = 0.2,
        trust_remote_code: bool = False,
        **kwargs: Any,
    ) -> None:
        """The LM and its value guide.

        Args:
            reward: What to steer toward, as `generate --guide` spells it: DIR:LABEL for a head, an energy, a word
                list, MODEL[:LABEL] for a Hugging Face classifier or reward model, or package.module:function.
            against: Another such guide, whose score is subtracted.
            lm: The frozen causal LM: a Hugging Face id or a folder.
            rank: Of the change to its output layer.
            kl: Weight 1 is set to this KL from the LM, in nats a token, or to less if that would ruin the text. `auto`
                is 0.3 in a chat, and otherwise 1. With null it keeps the reward's own scale.
            shares: Score every prefix, to give each token its share of the reward. By default, for heads, word lists,
                classifiers and energies that know prefixes.
            discount: A token is credited with the share of each later one, times this for each step between them.
            caution: From 0 to 1. More steers through likelier tokens, for lower perplexity and less variety.
            trust_remote_code: Let code that comes with a model run.
        """
        super().__init__(**kwargs)
        if reward is None:
            raise UserError("a value guide needs a reward, as in --model.reward runs/mood:positive.")
        require_at_least(1, "model", rank=rank)
        for name, value in {"discount": discount, "caution": caution}.items():
            if not 0 <= value <= 1:
                raise UserError(f"model.{name} is {value}, but must be from 0 to 1.")
        self.hold(lm, trust_remote_code)
        self.choices = [(reward, 1), *([] if against is None else [(against, -1)])]
        self.shares, self.discount, self.trust_remote_code = shares, discount, trust_remote_code
        self.caution, self.kl = caution, kl
        self._reward: Reward | None = None
        width = self.lm.output_layer.table.shape[1]
        self.network = ValueNetwork(width, min(rank, width))
        names = (spelled(reward), None if against is None else spelled(against))
        self.spec = ValueSpec(self.lm.name, self.lm.fingerprint, width, min(rank, width), *names, None)
        self.held_out = HeldOut(self._metrics)
        self._prompts: list[tuple[int, Prompt]] = []  # This rank's share of the first validation prompts, by row

    @property
    def reward(self) -> Reward:
        """It is loaded when first needed, so a checkpoint opens without it."""
        if self._reward is None:
            found = ((reward_scorer(one, self.lm, self.trust_remote_code), sign) for one, sign in self.choices)
            self._reward = Reward([Weighted(x.guide, sign * x.weight) for x, sign in found], self.shares, self.discount)
        return self._reward

    def task_of(self, data: Any, callbacks: Sequence[Callback]) -> dict[str, Any]:
        if rollouts := next((one for one in callbacks if isinstance(one, RolloutSampler)), None):
            data.room = Room(rollouts.tokens, "--rollouts.tokens")
        return {"chat": self.uses_template(data)}

    def build(self, chat: bool = False, **_: Any) -> None:
        self.spec = replace(self.spec, chat=chat, kl=None if self.kl is None else most_kl(self.kl, chat))

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "reward": digest(self.reward.fingerprint)}

    def guide(self) -> Value:
        return Value(self.network.low_rank(self.network.gain), self.spec)

    def shown_prompts(self, data: Any, count: int) -> list[Prompt]:
        return data.collate(data.held_out["validation"][:count])["prompts"]

    def export(self, folder: str | os.PathLike[str], training: dict[str, Any] | None = None) -> None:
        if not self.network.gain:
            notice("This guide does not steer yet: it has learned nothing, or no validation has set its strength.")
        super().export(folder, training)

    def forward(self, batch: dict[str, Any], weights: Tensor | float = 1.0) -> tuple[Tensor, ...]:
        """The centred shift, its variance under the alternatives' `weights`, and the baseline; 0 past a text's end."""
        shift, squares, baseline = self.network(
            self.lm.output_layer.table, batch["states"], batch["tokens"], batch["alternatives"]
        )
        return tuple(part * batch["is_written"] for part in (shift, (squares * weights).mean(-1), baseline))

    def training_step(self, batch: dict[str, Any], batch_idx: int) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, enabled=False):
            if not self.network.is_whitened:
                states, drawn = (batch[name][batch["is_written"]] for name in ("states", "alternatives"))
                self.network.whiten(self.lm.output_layer.table, states, drawn, self.mean_over_ranks)
            returns, count = batch["returns"] * batch["is_written"], batch["is_written"].sum().float()
            # Each batch's returns are scaled to a mean square of 1, so a reward's units do not matter.
            returns = returns / self.mean_over_ranks(returns.square().sum(), count).sqrt().clamp(min=1e-12)
            weights = (self.caution * batch["surprisals"]).exp() * batch["is_written"][..., None]
            shift, variance, baseline = self(batch, weights / self.mean_over_ranks(weights.mean(-1).sum(), count))
            advantage = returns - baseline
            losses = variance / 2 - advantage.detach() * shift + advantage.square() / 2
        loss = losses.sum() / self.mean_over_ranks(count, torch.ones_like(count))
        return {"loss": loss, "reward": batch["rewards"].mean(), "tokens": count}

    def on_validation_start(self) -> None:
        self._prompts = []

    def validation_step(self, batch: dict[str, Any], batch_idx: int) -> None:
        rows = batch.get("rows") or itertools.count(len(self._prompts))
        self._prompts += [pair for pair in zip(rows, batch["prompts"], strict=False) if 0 <= pair[0] < PROMPTS]
        is_written, rewards, self._rollout_tokens = batch["is_written"], batch["rewards"], batch["tokens"].shape[2]
        returns = batch["returns"] * is_written
        with torch.autocast(self.device.type, enabled=False):
            shift, variance, _ = self(batch)
        totals = [part.sum((1, 2)) for part in (returns * shift, variance, returns.square(), is_written.float())]
        totals += [rewards.mean(1), rewards.diff().any(1).float(), batch.get("steered_rewards", rewards).mean(1)]
        self.held_out.update(batch.get("rows"), torch.stack(totals, dim=1))

    def _metrics(self, values: Tensor) -> dict[str, Tensor]:
        """The loss is minus the correlation of the shift with the return, so it does not depend on U's scale."""
        total = dict(zip(_TOTALS, values.sum(0), strict=True))
        correlation = total["gained"] / (total["variance"] * total["squares"]).sqrt().clamp(min=1e-30)
        metrics = {"loss": -correlation, "reward": total["reward"] / len(values)}
        if self.trainer.testing:
            return {**metrics, "steered_reward": total["steered_reward"] / len(values)}
        if not self.trainer.sanity_checking:
            self._calibrate(total, len(values))
        return metrics

    def _calibrate(self, total: dict[str, Tensor], prompts: int) -> None:
        if not total["varies"]:
            raise DataError(CONSTANT.format(prompts, "validation "))
        if self.spec.kl is None:  # The least-squares fit of the return
            fitted = (total["gained"] / total["variance"]).nan_to_num(0).clamp(min=0)
            self.network.gain.copy_(fitted / self.lm.output_layer.scale)
            return
        # Every rank measures on the prompts of all, so that none waits long, and they take the first one's result.
        strategy = self.trainer.strategy
        gathered = [pair for rank in range(self.trainer.world_size) for pair in strategy.broadcast(self._prompts, rank)]
        ordered = [prompt for _, prompt in sorted(gathered, key=lambda pair: pair[0])]
        budget = Budget(self.lm, ordered, round(_LENGTHS_OF_A_ROLLOUT * self._rollout_tokens), self.spec.kl)
        # A shift's KL is about half of its variance.
        unit = float(2 * budget.kl * total["tokens"] / total["variance"]) ** 0.5 if total["variance"] else 0.0
        gain = unit * budget.strongest(lambda scale: Value(self.network.low_rank(scale * unit), self.spec))
        self.network.gain.fill_(strategy.broadcast(gain))
