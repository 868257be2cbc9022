"""The table of real, plain and resampled continuations."""

from dataclasses import replace
from itertools import islice
from typing import Any

from lightning.pytorch import Callback

from steerlet.callbacks.media import log_table, media_loggers
from steerlet.errors import require_at_least
from steerlet.generation.contract import Weighted
from steerlet.generation.options import Options
from steerlet.generation.prompts import Prompt
from steerlet.generation.resampling import Resampler


class SampleTable(Callback):
    def __init__(self, prompts: int = 4, candidates: int = 16, seed: int = 0) -> None:
        """Samples that are written after each validation, and shown at the end. They use top-k 10.

        Args:
            prompts: How many validation prefixes to continue; 0 turns the table off.
            candidates: The pool behind each resampled continuation.
            seed: Keys the draws.
        """
        require_at_least(0, "samples", prompts=prompts)
        require_at_least(1, "samples", candidates=candidates)
        self.prompts, self.candidates, self.seed = prompts, candidates, seed

    def rows(self, module: Any, data: Any) -> list[dict[str, str]]:
        """The module must be in eval mode."""
        batch = data.collate(list(islice(data.held_out["validation"], self.prompts)))
        length, sampling = module.spec.continuation_tokens, Options().sampling()
        plain = Resampler(module.lm, [], sampling, length, samples=1, candidates=1, batch_size=64, seed=self.seed)
        guided = replace(plain, scorers=[Weighted(module.guide())], candidates=self.candidates)
        prefixes, decode = batch["prefixes"], module.tokens.decode
        prompts = [Prompt("", prefix) for prefix in prefixes]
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

    def on_validation_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self.prompts and (loggers := media_loggers(trainer)):
            rows = self.rows(pl_module, trainer.datamodule)
            for logger in loggers:
                log_table(logger, "samples", rows, trainer.global_step)
