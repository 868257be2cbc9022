"""`transformers`' logits processors as guides: a user's own, and those that the sampler's settings ask for."""

from typing import Any

import transformers
from torch import Tensor

from steerlet.generation.contract import FunctionGuide, Weighted
from steerlet.generation.options import Options
from steerlet.lm.frozen import FrozenLM


class Processor(FunctionGuide):
    """A `LogitsProcessor`, or a list of them. It is given whole texts, with no padding."""

    def adjust(self, logits: Tensor, tokens: Tensor, hidden: Tensor) -> Tensor:
        return self.function(tokens, logits)


def sampler_processors(lm: FrozenLM, options: Options) -> list[Weighted]:
    """The repetition penalty, and what the LM's generation config rules out."""
    config, found = lm.generation_config, list[Any]()
    if options.repetition_penalty not in (None, 1):
        found.append(Processor(transformers.RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty or 1))))
    if size := config.get("no_repeat_ngram_size"):
        found.append(Processor(transformers.NoRepeatNGramLogitsProcessor(size)))
    if sequences := config.get("bad_words_ids"):
        found.append(Processor(transformers.NoBadWordsLogitsProcessor(sequences, lm.stops)))
    if ids := config.get("suppress_tokens"):
        found.append(Processor(transformers.SuppressTokensLogitsProcessor(ids, device=str(lm.device))))
    return list(map(Weighted, found))
