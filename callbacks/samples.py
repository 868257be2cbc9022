"""Tables of plain and guided continuations."""

from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Protocol, cast

from lightning.pytorch import Callback, LightningModule, Trainer

from steerlet.callbacks.media import is_wandb, log_table, media_loggers
from steerlet.callbacks.negatives import EnergyModule, Negatives
from steerlet.callbacks.sampling import together
from steerlet.callbacks.trained import TrainedModule, callbacks_of, data_of, first_of_type
from steerlet.datamodules.ordered import OrderedDataModule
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
    """An energy's samples: real, plain and resampled continuations of validation prefixes."""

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
        self.prompts = prompts
        self.candidates = candidates
        self.seed = seed
        self.upload = upload
        self.negatives: Negatives | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.negatives = first_of_type(callbacks_of(trainer), Negatives)

    def _plain_sampler(self, module: ResamplingModule) -> Resampler:
        """A sampler with no guide, which draws as the negatives are drawn."""
        length = module.spec.continuation_tokens
        sampling = Sampling(**module.spec.negatives)  # type: ignore[arg-type]
        lm = module.lm.for_chat if module.spec.chat else module.lm
        sampler = Resampler(lm, [], sampling, length, samples=1, candidates=1, batch_size=64, seed=self.seed)
        if self.negatives and self.negatives.server:
            return replace(sampler, server=RemoteSampler(self.negatives.server, module.lm, self.negatives.patience))
        return sampler

    def rows(self, module: ResamplingModule, data: OrderedDataModule) -> list[dict[str, str]]:
        """The table's rows, one for each prefix. The module must be in eval mode."""
        batch = data.collate(list(islice(data.held_out["validation"], self.prompts)))
        prompts = [of_prefix(prefix, module.spec.chat) for prefix in batch["prefixes"]]
        plain_sampler = self._plain_sampler(module)
        guided_sampler = replace(plain_sampler, scorers=[Weighted(module.guide())], candidates=self.candidates)
        columns = (batch["prefixes"], batch["real"], plain_sampler.run(prompts), guided_sampler.run(prompts))
        decode = module.lm.tokens.decode
        rows = []
        for prefix, real, (plain,), (resampled,) in zip(*columns, strict=True):
            rows.append(
                {
                    "prefix": decode(prefix),
                    "real": decode(real, prefix),
                    "plain": decode(plain.ids, prefix),
                    "resampled": decode(resampled.ids, prefix),
                }
            )
        return rows

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(ResamplingModule, pl_module)
        _write_table(self, trainer, module, lambda: self.rows(module, data_of(trainer)))


class SteeredSamples(Callback):
    """A linear guide's samples: plain replies, and replies steered toward and away from its target."""

    def __init__(self, prompts: int = 4, seed: int = 0, upload: bool = False) -> None:
        """Samples that are written after each validation, and shown at the end.

        Args:
            prompts: How many validation prompts to continue; 0 turns the table off.
            seed: Keys the draws.
            upload: Send the table to W&B too. It quotes your corpus, so by default it stays in the run's folder.
        """
        require_at_least(0, "samples", prompts=prompts)
        self.prompts = prompts
        self.seed = seed
        self.upload = upload

    def rows(self, module: SteeringModule, data: OrderedDataModule) -> list[dict[str, str]]:
        """The table's rows, one for each prompt."""
        prompts = module.shown_prompts(self.prompts)
        options = Options(seed=self.seed, max_new_tokens=_tokens_that_fit(module.lm, prompts))
        rows = [{"prompt": module.lm.tokens.decode(prompt.for_scorers)} for prompt in prompts]
        for column, weight in {"plain": 0, "toward": 1, "away": -1}.items():
            generator = Generator(module.lm, [Weighted(module.guide_at(weight))], options, False)
            for row, sample in zip(rows, generator.generate_encoded(prompts), strict=True):
                row[column] = sample.text
        return rows

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Write the table. In any earlier hook, the module has not yet set the guide's strength."""
        module = cast(SteeringModule, pl_module)
        _write_table(self, trainer, module, lambda: self.rows(module, data_of(trainer)))


def _tokens_that_fit(lm: FrozenLM, prompts: list[Prompt]) -> int:
    """The default length of a sample, or less where the LM's context ends sooner after the longest prompt."""
    if not lm.limit:
        return DEFAULT_NEW_TOKENS
    longest = max((len(prompt.ids) for prompt in prompts), default=0)
    room = lm.limit - 1 - longest
    return max(min(DEFAULT_NEW_TOKENS, room), 1)


def _write_table(
    table: SampleTable | SteeredSamples,
    trainer: Trainer,
    module: TrainedModule,
    draw_rows: Callable[[], list[dict[str, str]]],
) -> None:
    """Draw the rows on the first rank, and write them to samples/ and to the loggers that may have them."""
    if not table.prompts or trainer.sanity_checking:
        return

    def rows_on_first_rank() -> list[dict[str, str]]:
        with module.gathered():
            return draw_rows() if trainer.is_global_zero else []

    rows = together(trainer, rows_on_first_rank)
    if not rows:
        return
    write_json(Path(trainer.default_root_dir, "samples", f"step-{trainer.global_step}.json"), rows)
    for logger in media_loggers(trainer):
        if table.upload or not is_wandb(logger):
            log_table(logger, "samples", rows, trainer.global_step)
