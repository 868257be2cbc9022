"""Tables of plain and guided continuations."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.media import is_wandb, log_table, media_loggers
from steerlet.callbacks.negatives import EnergyModule, Negatives
from steerlet.callbacks.sampling import together
from steerlet.callbacks.trained import TrainedModule
from steerlet.errors import require_at_least
from steerlet.generation.contract import Weighted
from steerlet.generation.generator import Generator
from steerlet.generation.options import DEFAULT_NEW_TOKENS, Options
from steerlet.generation.prompts import Prompt, of_prefix
from steerlet.generation.resampling import Resampler
from steerlet.generation.server_sampler import RemoteSampler
from steerlet.guide_base.linear import LinearGuide
from steerlet.guides.energy.guide import Energy
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Sampling
from steerlet.storage import write_json


class ResamplingModule(EnergyModule, TrainedModule, Protocol):
    """What a table of resampled continuations needs of a LightningModule."""

    def guide(self) -> Energy: ...


class SteeringModule(TrainedModule, Protocol):
    """What a table of steered samples needs of a LightningModule."""

    @property
    def lm(self) -> FrozenLM: ...

    def shown_prompts(self, count: int) -> list[Prompt]: ...

    def guide_at(self, weight: float) -> LinearGuide: ...


class SampleTable(Callback):
    def __init__(self, prompts: int = 4, candidates: int = 16, seed: int = 0, upload: bool = False) -> None:
        """Samples that are written after each validation, and shown at the end. They are drawn as negatives are.

        Args:
            prompts: How many validation prefixes to continue; 0 turns the table off.
            candidates: The pool behind each resampled continuation.
            seed: Keys the draws.
            upload: Send the table to W&B too. It quotes your corpus, so by default it stays in the run's folder.
        """
        require_at_least(0, "samples", prompts=prompts)
        require_at_least(1, "samples", candidates=candidates)
        self.prompts, self.candidates, self.seed, self.upload = prompts, candidates, seed, upload
        self.negatives: Negatives | None = None

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        self.negatives = next((one for one in trainer.callbacks if isinstance(one, Negatives)), None)

    def rows(self, module: ResamplingModule, data: Any) -> list[dict[str, str]]:
        """The module must be in eval mode."""
        batch = data.collate(list(islice(data.held_out["validation"], self.prompts)))
        length = module.spec.continuation_tokens
        sampling = Sampling(**module.spec.negatives)  # type: ignore[arg-type]
        lm = module.lm.for_chat if module.spec.chat else module.lm
        plain = Resampler(lm, [], sampling, length, samples=1, candidates=1, batch_size=64, seed=self.seed)
        if self.negatives and self.negatives.server:
            plain = replace(plain, server=RemoteSampler(self.negatives.server, module.lm, self.negatives.patience))
        guided = replace(plain, scorers=[Weighted(module.guide())], candidates=self.candidates)
        prefixes, decode = batch["prefixes"], module.lm.tokens.decode
        prompts = [of_prefix(prefix, module.spec.chat) for prefix in prefixes]
        return [
            {
                "prefix": decode(prefix),
                "real": decode(real, prefix),
                "plain": decode(first[0].ids, prefix),
                "resampled": decode(chosen[0].ids, prefix),
            }
            for prefix, real, first, chosen in zip(
                prefixes, batch["real"], plain.run(prompts), guided.run(prompts), strict=True
            )
        ]

    def on_validation_epoch_end(self, trainer: Any, pl_module: LightningModule) -> None:
        module = cast(ResamplingModule, pl_module)
        _log(self, trainer, module, lambda: self.rows(module, trainer.datamodule))


class SteeredSamples(Callback):
    def __init__(self, prompts: int = 4, seed: int = 0, upload: bool = False) -> None:
        """Samples that are written after each validation, and shown at the end.

        Args:
            prompts: How many validation prompts to continue; 0 turns the table off.
            seed: Keys the draws.
            upload: Send the table to W&B too. It quotes your corpus, so by default it stays in the run's folder.
        """
        require_at_least(0, "samples", prompts=prompts)
        self.prompts, self.seed, self.upload = prompts, seed, upload

    def rows(self, module: SteeringModule, data: Any) -> list[dict[str, str]]:
        prompts, decode = module.shown_prompts(self.prompts), module.lm.tokens.decode
        room = (module.lm.limit or math.inf) - 1 - max((len(prompt.ids) for prompt in prompts), default=0)
        options = Options(seed=self.seed, max_new_tokens=int(max(min(DEFAULT_NEW_TOKENS, room), 1)))
        rows = [{"prompt": decode(prompt.for_scorers)} for prompt in prompts]
        for name, weight in {"plain": 0, "toward": 1, "away": -1}.items():
            generator = Generator(module.lm, [Weighted(module.guide_at(weight))], options, False)
            for row, sample in zip(rows, generator.generate_encoded(prompts), strict=True):
                row[name] = sample.text
        return rows

    def on_validation_end(self, trainer: Any, pl_module: LightningModule) -> None:
        """Only now has the module set the guide's strength."""
        module = cast(SteeringModule, pl_module)
        _log(self, trainer, module, lambda: self.rows(module, trainer.datamodule))


def _log(
    table: SampleTable | SteeredSamples,
    trainer: Trainer,
    module: TrainedModule,
    write: Callable[[], list[dict[str, str]]],
) -> None:
    if not table.prompts or trainer.sanity_checking:
        return

    def written() -> list[dict[str, str]]:
        with module.gathered():
            return write() if trainer.is_global_zero else []

    if not (rows := together(trainer, written)):
        return
    write_json(Path(trainer.default_root_dir, "samples", f"step-{trainer.global_step}.json"), rows)
    for logger in media_loggers(trainer):
        if table.upload or not is_wandb(logger):
            log_table(logger, "samples", rows, trainer.global_step)
