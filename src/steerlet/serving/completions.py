"""The work that one prompt of a request asks for."""

from collections.abc import Callable
from dataclasses import dataclass

from steerlet.generation.generator import Generator, Sample
from steerlet.generation.prompts import ExactPrompt, Prompt
from steerlet.generation.streaming import Piece, Streamer
from steerlet.serving.log_probs import Scored, scored, spelling
from steerlet.serving.replies import ScoredPiece


@dataclass(frozen=True)
class Completion:
    """`alternatives` is None unless log-probabilities are asked for. With `echoes`, the prompt's are too."""

    generator: Generator
    prompt: Prompt
    first_choice: int
    alternatives: int | None
    echoes: bool

    @property
    def bytes(self) -> int:
        resampler, lm = self.generator.resampler, self.generator.lm
        rows = min(resampler.samples * resampler.candidates, resampler.batch_size)
        new_tokens = self.prompt.params.new_tokens if self.prompt.params else 0
        return lm.footprint.of_batch(1, len(self.prompt.ids), rows, new_tokens)

    def _scored_prompt(self) -> list[Scored]:
        if not self.echoes or self.alternatives is None:
            return []
        tokens = self.generator.lm.tokens
        first, *rest = self.prompt.context(tokens)
        after = scored(self.generator, ExactPrompt("", [first]), rest, self.alternatives)
        return [Scored(spelling(tokens, first, []), None, []), *after]

    def write(self, emit: Callable[[Piece], None], streams: bool) -> None:
        of_prompt = self._scored_prompt()

        def with_log_probs(piece: Piece) -> None:
            if piece.sample and self.alternatives is not None:
                own = scored(self.generator, self.prompt, piece.sample.token_ids, self.alternatives)
                piece = ScoredPiece(piece.index, piece.text, piece.sample, of_prompt + own)
            emit(piece)

        streamer = Streamer(self.generator, with_log_probs, self.first_choice)
        if self.prompt.params and self.prompt.params.new_tokens:
            samples = self.generator.generate_encoded([streamer.subscribed(self.prompt) if streams else self.prompt])
        else:
            samples = iter([Sample(self.prompt.text, "", [], {}, False)] * self.generator.options.samples)
        for sample in samples:
            streamer.finish(sample)
