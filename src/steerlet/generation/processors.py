"""`transformers`' logits processors as guides: a user's own, and those that the sampler's settings ask for."""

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
    """Guides for the repetition penalty, and for what the LM's generation config rules out."""
    config = lm.generation_config
    processors = []
    if options.repetition_penalty is not None and options.repetition_penalty != 1:
        processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty)))
    if config.get("no_repeat_ngram_size"):
        processors.append(transformers.NoRepeatNGramLogitsProcessor(config["no_repeat_ngram_size"]))
    if config.get("bad_words_ids"):
        processors.append(transformers.NoBadWordsLogitsProcessor(config["bad_words_ids"], lm.stops))
    if config.get("suppress_tokens"):
        processors.append(transformers.SuppressTokensLogitsProcessor(config["suppress_tokens"], device=str(lm.device)))
    return [Weighted(Processor(processor)) for processor in processors]
