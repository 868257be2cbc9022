"""`transformers`' logits processors as guides: a user's own, and those that the sampler's settings ask for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from steerlet.fingerprints import code_fingerprint
from steerlet.generation.contract import Weighted, name_of
from steerlet.generation.options import Options
from steerlet.lm.frozen import FrozenLM


class RepetitionPenalty:
    name = "repetition penalty"

    def __init__(self, penalty: float, lm: FrozenLM) -> None:
        """The penalty depends on a logit's sign, and below fp32 the fused back end moves all of them alike."""
        self.penalty, table = penalty, lm.model.get_output_embeddings().weight
        self.mean_row = table.mean(0, dtype=torch.float32) if lm.is_fused and table.dtype != torch.float32 else None

    def adjust(self, logits: Tensor, tokens: Tensor, hidden: Tensor) -> Tensor:
        offset = 0 if self.mean_row is None else (hidden @ self.mean_row)[:, None]
        seen = logits.gather(1, tokens) + offset
        return logits.scatter(1, tokens, torch.where(seen < 0, seen * self.penalty, seen / self.penalty) - offset)


@dataclass(frozen=True)
class Processor:
    """A `LogitsProcessor`, or a list of them. It is given whole texts, with no padding."""

    processor: Callable[[Tensor, Tensor], Tensor]

    @property
    def name(self) -> str:
        return name_of(self.processor)

    @property
    def fingerprint(self) -> str:
        return code_fingerprint(self.processor)

    def adjust(self, logits: Tensor, tokens: Tensor, hidden: Tensor) -> Tensor:
        return self.processor(tokens, logits)


def sampler_processors(lm: FrozenLM, options: Options) -> list[Weighted]:
    """The repetition penalty, and what the LM's generation config rules out."""
    config, found = lm.generation_config, list[Any]()
    if options.repetition_penalty not in (None, 1):
        found.append(RepetitionPenalty(options.repetition_penalty or 1, lm))
    if size := config.get("no_repeat_ngram_size"):
        found.append(Processor(transformers.NoRepeatNGramLogitsProcessor(size)))
    if sequences := config.get("bad_words_ids"):
        found.append(Processor(transformers.NoBadWordsLogitsProcessor(sequences, lm.stops)))
    if ids := config.get("suppress_tokens"):
        found.append(Processor(transformers.SuppressTokensLogitsProcessor(ids, device=str(lm.device))))
    return list(map(Weighted, found))
