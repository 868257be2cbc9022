"""Generation from Python. `steerlet generate` is this and little more."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from steerlet import console
from steerlet.errors import UserError
from steerlet.generation.options import DEFAULT_CANDIDATES, DEFAULT_NEW_TOKENS, Options
from steerlet.generation.resampling import Resampler
from steerlet.lm.frozen import FrozenLM, load_lm
from steerlet.lm.settings import DEFAULT_LM
from steerlet.models.energy import Energy
from steerlet.models.guides import load

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Sample:
    """One output.

    Attributes:
        prompt: The text that was given.
        text: The continuation.
        token_ids: Its tokens, without the EOS that may have ended it.
        scores: A score from each guide that scored it. An energy's is −E: higher is more real.
        ended: Whether the LM ended the text before the length limit did.
    """

    prompt: str
    text: str
    token_ids: list[int]
    scores: dict[str, float]
    ended: bool


def generate(prompts: str | Iterable[str], **arguments: Any) -> list[Sample]:
    """Continue one prompt or many, and give each prompt's samples in turn. The arguments are those of `stream`."""
    return list(stream(prompts, **arguments))


def stream(
    prompts: str | Iterable[str],
    *,
    lm: Name | FrozenLM | None = None,
    energy: Name | Energy | None = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
    **options: Any,
) -> Iterator[Sample]:
    """Yield samples as they are finished. Every prompt is checked before the first is written.

    Args:
        prompts: One text or many.
        lm: A Hugging Face id, a folder, or what `load_lm` gave. By default the LM that the energy was trained on.
        energy: A run folder, an export, or what `load` gave. Candidates are resampled by exp(−E).
        device: Where models that are given by name run. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with a model run.
        progress: Show progress on standard error.
        options: samples, candidates, max_new_tokens, top_k, top_p, temperature, greedy, seed and batch_size.
    """
    settings = Options(**options)
    texts = [prompts] if isinstance(prompts, str) else list(prompts)
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
            raise UserError(f"prompt {number} is not valid text. Give a string that UTF-8 can hold.")
    if energy is None and (settings.candidates or 1) > 1:
        raise UserError("candidates need a guide to choose among them. Give an energy, or ask for more samples.")

    if energy is not None and not isinstance(energy, Energy):
        energy = load(energy, device=device, trust_remote_code=trust_remote_code)
    if lm is None:
        lm = (energy.lm or energy.spec.lm) if energy else DEFAULT_LM
    if not isinstance(lm, FrozenLM):
        lm = load_lm(lm, device=device, trust_remote_code=trust_remote_code)
    if energy and energy.spec.fingerprint != lm.fingerprint:
        console.notice(
            f"This energy was trained against {energy.spec.lm}, and {lm.name} is another model. "
            "It scores the text all the same; one trained against this LM would do better."
        )

    candidates = settings.candidates or (DEFAULT_CANDIDATES if energy else 1)
    if settings.greedy and candidates > 1:
        console.notice("Greedy candidates are all the same, so the energy has nothing to choose from.")
        candidates = 1
    resampler = Resampler(
        lm=lm,
        scorers=[energy] if energy else [],
        sampling=settings.sampling(),
        new_tokens=settings.max_new_tokens or (energy.spec.continuation_tokens if energy else DEFAULT_NEW_TOKENS),
        samples=settings.samples,
        candidates=candidates,
        batch_size=settings.batch_size or (64 if lm.device.type == "cpu" else 512),
        seed=settings.seed,
    )
    encoded = lm.tokens.encode(texts)
    for number, ids in enumerate(encoded, 1):
        mend = "Shorten it, or lower max_new_tokens."
        lm.check_room(len(lm.tokens.context(ids)), resampler.new_tokens, f"prompt {number}", mend)
    return _samples(resampler, texts, encoded, progress)


def _samples(resampler: Resampler, texts: list[str], encoded: list[list[int]], show: bool) -> Iterator[Sample]:
    total = len(texts) * resampler.samples * resampler.candidates
    with console.progress("Generating", total, show=show) as advance:
        for text, ids, winners in zip(texts, encoded, resampler.run(encoded, advance), strict=True):
            for winner in winners:
                yield Sample(text, resampler.lm.tokens.decode(winner.ids, ids), winner.ids, winner.scores, winner.ended)
