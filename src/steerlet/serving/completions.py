"""The work that one prompt of a request asks for."""

from collections.abc import Callable
from dataclasses import dataclass

from steerlet.generation.generator import Generator, Sample
from steerlet.generation.prompts import ExactPrompt, Prompt
from steerlet.generation.streaming import Piece, Streamer
from steerlet.serving.log_probs import TokenLogProbs, scored, spelling
from steerlet.serving.replies import ScoredPiece


@dataclass(frozen=True)
class CompletionJob:
    """One prompt of a request, and how its samples are to be written.

    Attributes:
        first_choice: The index of its first sample among the request's choices.
        alternatives: How many of the likeliest tokens go with each log-probability. With None, none is asked for.
        echoes: Whether the prompt's tokens get log-probabilities too.
    """

    generator: Generator
    prompt: Prompt
    first_choice: int
    alternatives: int | None
    echoes: bool

    @property
    def bytes(self) -> int:
        """An estimate of the memory that it will take."""
        resampler = self.generator.resampler
        rows = min(resampler.samples * resampler.candidates, resampler.batch_size)
        return self.generator.lm.footprint.of_batch(1, len(self.prompt.ids), rows, self._new_tokens)

    @property
    def _new_tokens(self) -> int:
        return self.prompt.params.new_tokens if self.prompt.params else 0

    def _scored_prompt(self) -> list[TokenLogProbs]:
        if not self.echoes or self.alternatives is None:
            return []
        tokens = self.generator.lm.tokens
        first, *rest = self.prompt.context(tokens)
        after = scored(self.generator, ExactPrompt("", [first]), rest, self.alternatives)
        return [TokenLogProbs(spelling(tokens, first, []), None, []), *after]

    def write(self, emit: Callable[[Piece], None], streams: bool) -> None:
        """Write the samples, and `emit` their pieces: as they come if it `streams`, and otherwise each whole."""
        of_prompt = self._scored_prompt()

        def with_log_probs(piece: Piece) -> None:
            if piece.sample and self.alternatives is not None:
                of_sample = scored(self.generator, self.prompt, piece.sample.token_ids, self.alternatives)
                piece = ScoredPiece(piece.index, piece.text, piece.sample, of_prompt + of_sample)
            emit(piece)

        streamer = Streamer(self.generator, with_log_probs, self.first_choice)
        if self._new_tokens:
            prompt = streamer.subscribed(self.prompt) if streams else self.prompt
            samples = self.generator.generate_encoded([prompt])
        else:  # A harness asks for no tokens, to have a prompt scored.
            samples = iter([Sample(self.prompt.text, "", [], {}, False)] * self.generator.options.samples)
        for sample in samples:
            streamer.finish(sample)
