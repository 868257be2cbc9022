"""Generation from Python. `steerlet generate` is this and little more."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, TypedDict, Unpack

import torch

from steerlet import console
from steerlet.errors import UserError
from steerlet.generation.guides import GuideArguments, gather
from steerlet.generation.options import DEFAULT_NEW_TOKENS, OptionArguments, Options
from steerlet.generation.planning.planner import Brief, Planner, Start
from steerlet.generation.prompts import Prompt, checked, in_chat
from steerlet.generation.resampling import Candidate, Resampler
from steerlet.generation.residual import WithResidual
from steerlet.generation.steering.settings import Pplm
from steerlet.generation.steering.steerer import Steerer
from steerlet.lm.variants import running_as

# Under steering each row has caches of its own, so long texts get smaller batches.
_STEERED_TOKENS_PER_ROW = 96
_PLANNED_TOKENS_PER_ROW = 512


class Arguments(GuideArguments, OptionArguments, total=False):
    """The keywords of `generate`, `stream`, `infill` and `fill`."""

    pplm: Pplm | None
    progress: bool


class Section(TypedDict):
    name: str | None
    sentences: list[str]


@dataclass(frozen=True)
class Sample:
    """One output.

    Attributes:
        prompt: The text that was given.
        text: The continuation, or what fills the prompt's blank.
        token_ids: Its tokens, without the EOS that may have ended it.
        scores: A score from each guide that scored it. Higher is better, but for coherence: an energy's is −E, and an
            attribute's is a log-likelihood.
        ended: Whether the LM ended the text before the length limit did.
    """

    prompt: str
    text: str
    token_ids: list[int]
    scores: dict[str, float]
    ended: bool


@dataclass(frozen=True)
class PlannedSample(Sample):
    """A decoder's output.

    Attributes:
        document: The whole text, given sentences included, with sections as headings or turns as lines.
        sections: The same, as each section's name and sentences.
    """

    document: str
    sections: list[Section]


class Writer:
    """Guides and settings, loaded and checked once. `stream` documents the arguments."""

    @torch.inference_mode(False)
    def __init__(self, *, pplm: Pplm | None = None, progress: bool = True, **arguments: Any) -> None:
        named = {name: arguments.pop(name) for name in GuideArguments.__annotations__ if name in arguments}
        if unknown := arguments.keys() - {field.name for field in fields(Options)}:
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.options = o = Options(**arguments)
        given = {name for name, value in named.items() if value not in (None, [])}
        o.check_with(pplm, given)
        candidates = o.pool(given)
        guides = gather(**named, can_rank=candidates > 1, precision=o.precision)
        self.guides = guides = replace(guides, lm=running_as(guides.lm, o.precision, o.compile))
        self.progress, self.told = progress, set[str]()
        if o.greedy and candidates > 1 and not guides.plan:
            console.notice("Greedy candidates are all the same, so there is nothing to choose from.")
            candidates = 1

        start: Start = guides.lm.prefill
        self.steerer = None
        if guides.steers and o.strength != 0:
            knobs = (pplm or Pplm(), o.strength or 1.0, o.temperature or 1.0)
            start = self.steerer = Steerer(guides.lm, guides.bags.steering, guides.targets, o.method, *knobs)
        if guides.residual:
            start = WithResidual(start, guides.residual.second)
        self.planner = guides.plan and Planner(guides.plan, o, start)
        length = guides.energy.spec.continuation_tokens if guides.energy else DEFAULT_NEW_TOKENS
        if o.resample != "whole" and guides.energy and not guides.energy.spec.every_prefix and o.block_tokens % length:
            console.notice(f"This energy knows only whole continuations of {length} tokens. See --model.every_prefix.")
        self.resampler = Resampler(
            lm=guides.lm,
            scorers=guides.scorers,
            sampling=o.sampling(),
            new_tokens=o.max_new_tokens or (self.planner.usual_tokens() if self.planner else length),
            samples=o.samples,
            candidates=candidates,
            batch_size=o.batch_size or (64 if guides.lm.device.type == "cpu" else 512),
            seed=o.seed,
            start=start,
            takes_best=o.pick == "best" if o.pick else not o.draws(given),
            min_dist=o.min_dist if guides.has_goals and not guides.plan else 0.0,
            method=o.resample,
            block_tokens=o.block_tokens,
        )

    def prompts(self, given: str | Iterable[str], first_row: int = 0) -> list[Prompt]:
        texts, lm, energy = checked(given), self.guides.lm, self.guides.energy
        if self.planner:
            return [self.planner.brief(text, number) for number, text in enumerate(texts, first_row + 1)]
        if self.options.chat:
            encoded = in_chat(lm.tokens, texts)
        else:
            encoded = lm.tokens.encode([text + (energy.spec.separator if energy else "") for text in texts])
        # A head looks ahead of the last token.
        ahead = self.steerer.settings.horizon_length - 1 if self.steerer and self.guides.targets.members else 0
        for number, ids in enumerate(encoded, first_row + 1):
            mend = "Shorten it, or lower max_new_tokens."
            lm.check_room(len(lm.tokens.context(ids)), self.resampler.new_tokens + ahead, f"prompt {number}", mend)
        return [Prompt(*pair) for pair in zip(texts, encoded, strict=True)]

    def write(self, prompts: str | Iterable[str], first_row: int = 0) -> Iterator[Sample]:
        return self.follow(self.prompts(prompts), first_row)

    @torch.inference_mode(False)  # A caller's would leave PPLM with no gradients.
    def follow(self, prompts: Sequence[Any], first_row: int = 0) -> Iterator[Sample]:
        resampler, planner = replace(self.resampler, first_row=first_row), self.planner
        length = max((len(prompt.ids) for prompt in prompts), default=0) + resampler.new_tokens
        allowance = length
        if planner:
            resampler = replace(resampler, planned=lambda rows, keys: planner.trunk([prompts[r] for r in rows], keys))
            length, allowance = min(length, planner.decoder.spec.max_tokens), _PLANNED_TOKENS_PER_ROW
        if self.steerer and self.steerer.copies_cache:
            allowance = _STEERED_TOKENS_PER_ROW
        if not self.options.batch_size and length > allowance:
            resampler = replace(resampler, batch_size=max(resampler.batch_size * allowance // length, 1))
        total = len(prompts) * resampler.samples * resampler.candidates
        with console.progress("Generating", total, show=self.progress) as advance:
            for prompt, winners in zip(prompts, resampler.run([p.ids for p in prompts], advance), strict=True):
                yield from (self._sample(prompt, winner) for winner in winners)

    def _tell(self, message: str) -> None:
        if message not in self.told:
            self.told.add(message)
            console.notice(message)

    def _sample(self, prompt: Prompt, winner: Candidate) -> Sample:
        if any(one.scorer.kind == "coherence" for one in self.guides.scorers) and "coherence" not in winner.scores:
            self._tell("No candidate had three sentences, so coherence could not choose. Raise --max_new_tokens.")
        if self.planner and not winner.ended and not self.options.force_length:
            self._tell(
                "A document ran out of tokens before its end. Raise --max_new_tokens, or train its decoder more."
            )
        found = (winner.ids, winner.scores, winner.ended)
        if not (self.planner and isinstance(prompt, Brief)):
            return Sample(prompt.text, self.guides.lm.tokens.decode(winner.ids, prompt.ids), *found)
        whole, text = self.planner.document(prompt, winner.ids, winner.ended)
        if prompt.count and winner.ended and abs(len(whole) - prompt.count) > prompt.count / 4:
            self._tell("A document missed the asked number of sentences by over a quarter. Train its decoder more.")
        sections = [Section(name=name, sentences=[whole.sentences[i] for i in span]) for name, span in whole.spans()]
        return PlannedSample(prompt.text, text, *found, whole.shown(self.planner.decoder.spec.unit), sections)


def stream(prompts: str | Iterable[str] = "", **arguments: Unpack[Arguments]) -> Iterator[Sample]:
    """Yield each prompt's samples as they are finished. Every prompt is checked before the first is written.

    A guide is a run folder, an export, a Hub id, or what `load` gave.

    Args:
        prompts: One text or many.
        lm: A Hugging Face id, a folder, or what `load_lm` gave. By default the LM that a guide was trained on.
        plan: A decoder. It writes whole documents, and gives `PlannedSample`s.
        attribute: "DIR:LABEL[:WEIGHT]" or (guide, label[, weight]), or a list of them. A negative weight steers away.
        words: "FILE_OR_TOPIC[:WEIGHT]" or (file or topic, weight), or a list of them.
        residual: A residual LM, whose logits are added to the LM's.
        energy: An energy, or (energy, weight). Candidates are resampled by exp(−E).
        coherence: An encoder, or (encoder, weight). Smoother candidates are preferred.
        scorer: "MODEL[:LABEL][:WEIGHT]" for a Hugging Face classifier or reward model; or a function or object of your
            own, alone or as (scorer, weight); or a list of them. See `check_scorer`.
        pplm: PPLM's own settings, as a `Pplm`.
        device: Where models that are given by name run. By default, a CUDA GPU if there is one.
        trust_remote_code: Let code that comes with a model run.
        progress: Show progress on standard error.
        samples, candidates, max_new_tokens, seed, strength, sentences and the rest: As the command's flags.
    """
    return Writer(**arguments).write(prompts)


def generate(prompts: str | Iterable[str] = "", **arguments: Unpack[Arguments]) -> list[Sample]:
    """Continue one prompt or many, and give each prompt's samples in turn. The arguments are those of `stream`."""
    return list(stream(prompts, **arguments))


def infill(texts: str | Iterable[str], **arguments: Unpack[Arguments]) -> list[Sample]:
    """Write the sentence that `___` stands for in each text, with the decoder that `plan` names."""
    if not arguments.get("plan"):
        raise UserError("infilling needs a decoder. Give plan=DIR.")
    return list(Writer(**{**arguments, "infill": True}).write(texts))  # type: ignore[arg-type]
