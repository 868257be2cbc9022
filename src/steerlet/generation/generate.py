"""Generation from Python. `steerlet generate` is this and little more."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from steerlet import console
from steerlet.errors import UserError
from steerlet.generation.guides import AttributeChoice, Name, WordsChoice, gather
from steerlet.generation.options import DEFAULT_CANDIDATES, DEFAULT_NEW_TOKENS, Options
from steerlet.generation.resampling import Resampler
from steerlet.generation.steering.settings import Pplm
from steerlet.generation.steering.steerer import Steerer
from steerlet.lm.frozen import FrozenLM
from steerlet.models.energy import Energy

# Under steering each row has caches of its own, so long texts get smaller batches.
_STEERED_TOKENS_PER_ROW = 96


@dataclass(frozen=True)
class Sample:
    """One output.

    Attributes:
        prompt: The text that was given.
        text: The continuation.
        token_ids: Its tokens, without the EOS that may have ended it.
        scores: A score from each guide that scored it. Higher is better: an energy's is −E, and an
            attribute's is a log-likelihood.
        ended: Whether the LM ended the text before the length limit did.
    """

    prompt: str
    text: str
    token_ids: list[int]
    scores: dict[str, float]
    ended: bool


class Writer:
    """Guides and settings, loaded and checked once. `stream` documents the arguments."""

    def __init__(
        self,
        *,
        lm: Name | FrozenLM | None = None,
        energy: Name | Energy | None = None,
        attribute: AttributeChoice | list[AttributeChoice] | None = None,
        words: WordsChoice | list[WordsChoice] | None = None,
        pplm: Pplm | None = None,
        device: str | None = None,
        trust_remote_code: bool = False,
        progress: bool = True,
        **options: Any,
    ) -> None:
        self.options = settings = Options(**options)
        settings.check_with(pplm, has_energy=energy is not None, has_goals=bool(attribute or words))
        self.guides = guides = gather(lm, energy, attribute, words, device=device, trust_remote_code=trust_remote_code)
        self.progress = progress
        candidates = settings.candidates or (DEFAULT_CANDIDATES if guides.energy else 1)
        if settings.greedy and candidates > 1:
            console.notice("Greedy candidates are all the same, so there is nothing to choose from.")
            candidates = 1
        steerer = None
        if guides.steers and settings.strength != 0:
            knobs = (pplm or Pplm(), settings.strength or 1.0, settings.temperature or 1.0)
            steerer = Steerer(guides.lm, guides.bags, guides.targets, settings.method, *knobs)
        length = guides.energy.spec.continuation_tokens if guides.energy else DEFAULT_NEW_TOKENS
        self.steerer = steerer
        self.resampler = Resampler(
            lm=guides.lm,
            scorers=guides.scorers,
            sampling=settings.sampling(),
            new_tokens=settings.max_new_tokens or length,
            samples=settings.samples,
            candidates=candidates,
            batch_size=settings.batch_size or (64 if guides.lm.device.type == "cpu" else 512),
            seed=settings.seed,
            start=steerer,
            takes_best=guides.energy is None,
            min_dist=settings.min_dist if guides.steers else 0.0,
        )

    def write(self, prompts: str | Iterable[str], first_row: int = 0) -> Iterator[Sample]:
        texts = [prompts] if isinstance(prompts, str) else list(prompts)
        for number, text in enumerate(texts, 1):
            if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
                raise UserError(f"prompt {number} is not valid text. Give a string that UTF-8 can hold.")
        lm, resampler = self.guides.lm, replace(self.resampler, first_row=first_row)
        encoded = lm.tokens.encode(texts)
        # A head looks ahead of the last token.
        ahead = self.steerer.settings.horizon_length - 1 if self.steerer and self.guides.targets.members else 0
        for number, ids in enumerate(encoded, 1):
            mend = "Shorten it, or lower max_new_tokens."
            lm.check_room(len(lm.tokens.context(ids)), resampler.new_tokens + ahead, f"prompt {number}", mend)
        if self.steerer and self.steerer.copies_cache and not self.options.batch_size and encoded:
            share = min(_STEERED_TOKENS_PER_ROW / (max(map(len, encoded)) + resampler.new_tokens), 1)
            resampler = replace(resampler, batch_size=max(int(resampler.batch_size * share), 1))
        return self._samples(resampler, texts, encoded)

    def _samples(self, resampler: Resampler, texts: list[str], encoded: list[list[int]]) -> Iterator[Sample]:
        total = len(texts) * resampler.samples * resampler.candidates
        with console.progress("Generating", total, show=self.progress) as advance:
            for text, ids, winners in zip(texts, encoded, resampler.run(encoded, advance), strict=True):
                for winner in winners:
                    continuation = resampler.lm.tokens.decode(winner.ids, ids)
                    yield Sample(text, continuation, winner.ids, winner.scores, winner.ended)


def stream(prompts: str | Iterable[str], **arguments: Any) -> Iterator[Sample]:
    """Yield each prompt's samples as they are finished. Every prompt is checked before the first is written.

    Args:
        prompts: One text or many.
        lm: A Hugging Face id, a folder, or what `load_lm` gave. By default the LM that a guide was trained on.
        energy: A run folder, an export, or what `load` gave. Candidates are resampled by exp(−E).
        attribute: "DIR:LABEL[:WEIGHT]" or (guide, label[, weight]), or a list of them. A negative weight steers away.
        words: "FILE_OR_TOPIC[:WEIGHT]" or (file or topic, weight), or a list of them.
        pplm: PPLM's own settings, as a `Pplm`.
        device: Where models that are given by name run. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with a model run.
        progress: Show progress on standard error.
        samples, candidates, max_new_tokens, top_k, top_p, temperature, greedy, seed, batch_size, strength, method,
        min_dist: As the command's flags.
    """
    return Writer(**arguments).write(prompts)


def generate(prompts: str | Iterable[str], **arguments: Any) -> list[Sample]:
    """Continue one prompt or many, and give each prompt's samples in turn. The arguments are those of `stream`."""
    return list(stream(prompts, **arguments))
