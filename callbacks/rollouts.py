"""The generation callback of a value guide: it adds the LM's rollouts and their rewards to each batch of prompts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer

from steerlet.callbacks.sampling import ServedCallback, together
from steerlet.errors import DataError, require_at_least
from steerlet.generation.chain import chained
from steerlet.generation.contract import Batch, Weighted
from steerlet.generation.options import Options
from steerlet.generation.parts import by_contexts
from steerlet.generation.rollouts import read_rollouts, roll_out
from steerlet.lm.variants import in_precision
from steerlet.models.settings import SERVER_PATIENCE, Precision, Sampling

# A rare reward, such as a word list's, may be the same for a few batches.
_PROMPTS_UNTIL_CONSTANT = 256
CONSTANT = (
    "the reward was the same for all the rollouts of each of {:,} {}prompts, so there is nothing to learn. Give one "
    "that depends on the continuation. For a rare one, give prompts that lead to it or raise --rollouts.count."
)


class RolloutSampler(ServedCallback):
    """A rollout is keyed by the seed, its prompt, its index and the epoch, and is used once. So there is no state to
    save, and only validation's are kept.
    """

    def __init__(
        self,
        count: int = 2,
        tokens: int = 20,
        seed: int = 0,
        precision: Precision | None = None,
        server: str | None = None,
        patience: float = SERVER_PATIENCE,
    ) -> None:
        """The LM's own continuations, from which the guide learns.

        Args:
            count: Rollouts of each prompt. They are each other's baseline, so there are two or more.
            tokens: The length of a rollout.
            seed: Keys the draws.
            precision: Of the LM while it samples. By default fp32 on a CPU, and bf16 on a GPU.
            server: The address of an inference server that runs the LM, to sample there. The LM here only reads.
            patience: The seconds for which a server that fails is tried again.
        """
        require_at_least(2, "rollouts", count=count)
        require_at_least(1, "rollouts", tokens=tokens)
        self.count, self.tokens, self.seed, self.precision = count, tokens, seed, precision
        self.use_server("rollouts", server, patience)
        self.validation: dict[tuple[int, ...], dict[str, Any]] = {}
        self.unvaried: int | None = 0  # Prompts so far, until one's rewards differ

    def _rows(self, module: Any, batch: dict[str, Any]) -> Batch:
        lm, pairs = in_precision(module.lm, self.precision), zip(batch["ids"], batch["refreshes"], strict=True)
        lm = lm.for_chat if any(prompt.is_chat for prompt in batch["prompts"]) else lm
        keys = [[(self.seed, "rollout", *pair, index) for index in range(self.count)] for pair in pairs]
        contexts = [prompt.context(lm.tokens) for prompt in batch["prompts"]]
        if lm.limit and (longest := max(map(len, contexts))) + self.tokens > lm.limit:
            raise DataError(
                f"a prompt has {longest:,} tokens and {self.tokens:,} are to follow, but the context of {lm.name} "
                f"holds {lm.limit:,}. Shorten it, or lower --rollouts.tokens."
            )
        return Batch(lm, contexts, keys, self.tokens, batch["prompts"])

    def draw(self, module: Any, batch: dict[str, Any], steers: bool = False) -> dict[str, Any]:
        """With `steers`, the guide also writes each rollout. With no server, from the same random numbers."""
        rows, ahead = self._rows(module, batch), batch.pop("following", [])
        if self.server:
            texts = self.served(module, [rows, *(self._rows(module, x) for x in ahead)], Sampling(), rows.lm.stops)

        def of_part(part: Batch, prompts: Sequence[int]) -> dict[str, Any]:
            rollouts = read_rollouts(part, [texts[index] for index in prompts]) if self.server else roll_out(part)
            rewards, returns = module.reward.of(rollouts)
            drawn = {name: getattr(rollouts, name) for name in ("tokens", "is_written", "alternatives", "surprisals")}
            drawn.update(states=rollouts.states[:, :, :-1], rewards=rewards, returns=returns)
            if steers:
                (guide := module.guide()).attach(part.lm, Options())
                steered = roll_out(part, chained([Weighted(guide)]))
                drawn["steered_rewards"] = replace(module.reward, shares=False).of(steered)[0]
            return drawn

        with rows.lm.running():
            parts = by_contexts(rows, of_part)
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _together(self, trainer: Trainer, *arguments: Any) -> dict[str, Any]:
        return together(trainer, lambda: self.draw(*arguments))

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        batch.update(self._together(trainer, pl_module, batch))
        if self.unvaried is None or trainer.strategy.reduce_boolean_decision(
            bool(batch["rewards"].diff().any()), False
        ):
            self.unvaried = None
            return
        self.unvaried += len(batch["rewards"]) * trainer.world_size
        if self.unvaried >= _PROMPTS_UNTIL_CONSTANT:
            raise DataError(CONSTANT.format(self.unvaried, ""))

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if (key := (dataloader_idx, batch_idx, *batch["ids"])) not in self.validation:
            self.validation[key] = self._together(trainer, pl_module, batch)
        batch.update(self.validation[key])

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        batch.update(self._together(trainer, pl_module, batch, True))
