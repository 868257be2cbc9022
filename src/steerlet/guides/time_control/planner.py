"""From what the user gives of a document to a plan for each sample, and from a sample's tokens back to a document."""

from dataclasses import dataclass, field, fields
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor

from steerlet import spacing
from steerlet.console import Once, notice
from steerlet.data.outline import Outline
from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Preferences, Start, Weighted
from steerlet.generation.generator import Generator, Sample
from steerlet.generation.options import Options
from steerlet.generation.prompts import Prompt
from steerlet.guides.time_control.conditioning import Plans, progress_latents
from steerlet.guides.time_control.decoder import Decoder
from steerlet.guides.time_control.decoding import NEVER, PlannedState
from steerlet.guides.time_control.documents import BLANK, PlannedSample, Section, is_unfinished, sides_of_blank
from steerlet.guides.time_control.pace import LATENTS_PER_SENTENCE, Pace
from steerlet.guides.time_control.settings import PlanOptions, PlanShape
from steerlet.keys import Key, normals, permutation, uniforms
from steerlet.lm.decoding import DecodeState
from steerlet.tokenization.tokens import Ids

_TOKENS_PER_ROW = 512  # Longer rows get smaller batches.
# Sentences vary in length, so a plan gets room for half as many again, and a few more.
_ROOM_PER_SENTENCE = 1.5
_SPARE_SENTENCES = 4


@dataclass(frozen=True)
class PlannedPrompt(Prompt):
    """What is given of a document.

    Attributes:
        opening: The sentences that it starts with.
        closing: The sentences that it ends with.
        is_unfinished: Whether the opening's last sentence is to be continued.
        count: How many sentences there are to be in all, if that is set.
        missing: Latents for the sentences between, in place of a plan.
    """

    opening: Outline
    closing: Outline
    is_unfinished: bool
    count: int | None
    missing: Tensor | None = None


def _through(path: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """The path [sentences, d], bent to start with the latents `before` and end with `after`.

    The shift that each end needs fades toward the other end.
    """
    start = len(before)
    end = len(path) - len(after)
    no_shift = torch.zeros_like(path[0])
    first_shift = before[-1] - path[start - 1] if len(before) else no_shift
    last_shift = after[0] - path[end] if len(after) else no_shift
    progress = torch.linspace(0, 1, end - start + 2, dtype=path.dtype)[1:-1, None]
    return torch.cat([before, path[start:end] + first_shift.lerp(last_shift, progress), after])


def _order_of(sections: list[int]) -> list[int]:
    """The sections that sentences pass through, with each run of one given once."""
    return [section for section, _ in groupby(sections)]


@dataclass(frozen=True)
class Planner:
    """A decoder as a guide. It serves that decoder's own LM."""

    decoder: Decoder
    options: PlanOptions
    tell: Once = field(default_factory=Once)
    # The latents of a batch's given sentences, which all of a prompt's samples share
    _latents_of: dict[tuple[str, ...], Tensor] = field(default_factory=dict, init=False, repr=False, compare=False)
    name = "plan"

    def __post_init__(self) -> None:
        kind = self.decoder.spec.conditioning
        options = self.options
        if kind == "ilm" and (not options.infill or options.sentences_in_blank > 1):
            raise UserError("this decoder was trained to fill one blank with one sentence. Give it --infill.")
        if options.plan_shape == "outline" and options.infill:
            raise UserError("an outline is for a whole document, and --infill fills a blank. Leave out --plan_shape.")
        if options.plan_shape == "outline" and not self.decoder.outlines:
            raise UserError("this decoder has no outlines. Train a new one, on sentences in named sections.")
        is_end_enforced = options.infill or options.last or self.shape == "outline"
        if options.sentences and not (self.decoder.conditioning.has_plan or is_end_enforced):
            raise UserError(f"a decoder with {kind!r} conditioning has no plan, so it cannot be asked for --sentences.")

    @property
    def shape(self) -> PlanShape:
        """The shape of its plans. A bridge decoder follows an outline by default, and a baseline only if asked to."""
        is_default = self.options.shape == "empirical" and not self.options.plan_shape
        if is_default and self.decoder.outlines and self.decoder.encoder:
            return "outline"
        return self.options.shape

    @property
    def fingerprint(self) -> str:
        return self.decoder.fingerprint

    @property
    def preferences(self) -> Preferences:
        return Preferences(
            new_tokens=self._default_new_tokens(),
            is_random=True,
            row_tokens=_TOKENS_PER_ROW,
            context_tokens=self.decoder.spec.max_tokens,
        )

    def _default_new_tokens(self) -> int:
        """Room enough for the longest plan. A forced length fills all of its room, and so gets none to spare."""
        options = self.options
        spec = self.decoder.spec
        if options.force_length:
            return round(spec.sentence_tokens * options.sentences) if options.sentences else spec.max_tokens
        if options.infill:
            count = options.sentences_in_blank
        elif options.sentences:
            count = options.sentences
        else:
            count = int(self.decoder.dynamics.lengths.max())
        return round(spec.sentence_tokens * (_ROOM_PER_SENTENCE * count + _SPARE_SENTENCES))

    def _parsed(self, text: str) -> Outline:
        return self.decoder.splitter.parse(text, self.decoder.spec.sections)

    def _with_first_tag(self, outline: Outline) -> Outline:
        """The outline, opening in a section even if it names none, as documents did in training."""
        openings = {}
        if outline and self.decoder.spec.sections:
            openings[0] = self.decoder.spec.sections[0]
        openings.update(outline.openings)
        return Outline(outline.sentences, openings)

    def prompt(self, text: str, number: int) -> PlannedPrompt:
        """The user's text as a prompt. `number` is what messages call it."""
        if self.options.infill:
            before, after = sides_of_blank(text, f"prompt {number}", self.decoder.spec.unit)
            return self.between(text, self._parsed(before), self._parsed(after))
        opening = self._with_first_tag(self._parsed(text))
        closing = self._parsed(self.options.last or "")
        if BLANK.search(text):
            notice(f"Prompt {number} is continued as it is. To fill its blank, add --infill.")
        count = self.options.sentences
        if count and count < len(opening) + len(closing):
            raise UserError(f"over {count} sentences are already given with prompt {number}. Raise --sentences.")
        ids = list(chain.from_iterable(self.decoder.marks.spelled(opening)))
        ends_within_sentence = bool(opening) and is_unfinished(text)
        if ends_within_sentence:
            ids.pop()  # The last sentence's boundary
        return PlannedPrompt(text, ids, opening, closing, is_unfinished=ends_within_sentence, count=count)

    def between(self, text: str, before: Outline, after: Outline) -> PlannedPrompt:
        """The prompt for a blank between two runs of sentences."""
        marks = self.decoder.marks
        before = self._with_first_tag(before)
        if self.decoder.spec.conditioning == "ilm":
            ids = marks.question(marks.spelled(before), marks.spelled(after))
        else:
            ids = list(chain.from_iterable(marks.spelled(before)))
        count = len(before) + self.options.sentences_in_blank + len(after)
        return PlannedPrompt(text, ids, before, after, is_unfinished=False, count=count)

    def _latents(self, outline: Outline) -> Tensor:
        assert self.decoder.encoder
        sentences = tuple(outline.sentences)
        if sentences not in self._latents_of:
            self._latents_of[sentences] = self.decoder.encoder.encode(outline.sentences).double()
        return self._latents_of[sentences]

    def _plan_length(self, prompt: PlannedPrompt, key: Key, new_tokens: int) -> int:
        """How many latents a plan has. Unless that is set, at least one is for a sentence that is not given."""
        if prompt.count is not None:
            return prompt.count
        given_sentences = len(prompt.opening) + len(prompt.closing)
        if self.options.force_length:
            planned = round(LATENTS_PER_SENTENCE * new_tokens / self.decoder.spec.sentence_tokens)
            return given_sentences + max(planned, 1)
        (uniform,) = uniforms((*key, "length"), 1)
        return max(self.decoder.dynamics.length(uniform), given_sentences + 1)

    def _bridge_plan(self, before: Tensor, after: Tensor, count: int, key: Key) -> Tensor:
        """The paper's plan (Wang et al., 2022): a Brownian bridge from the last latent `before` to the first `after`.

        An end that is not given is drawn, and is then the latent of the document's first or last sentence.
        """
        dynamics = self.decoder.dynamics
        size = self.decoder.spec.latent_size
        opening = len(before)
        has_opening = opening > 0
        has_closing = len(after) > 0
        first, last = dynamics.ends(
            torch.from_numpy(normals((*key, "ends"), 2 * size)),
            first=before[0] if has_opening else None,
            last=after[-1] if has_closing else None,
        )
        if not has_opening:
            before = first[None]
        if not has_closing:
            after = last[None]

        steps = max(count - len(before) - len(after) + 1, 1)
        noise = torch.from_numpy(normals((*key, "bridge"), steps * size)).view(steps, size)
        noise_scale = 0.0 if self.options.shape == "straight" else self.options.plan_noise
        bridge = dynamics.bridge(before[-1], after[0], noise * noise_scale)
        plan = torch.cat([before, bridge[1:-1], after])
        # A drawn end is dropped where there is no room for it.
        plan = plan[-count:] if has_closing else plan[:count]

        # The other two controls spoil all of the plan that follows the opening.
        if self.options.shape == "constant":
            plan[opening:] = before[-1]
        elif self.options.shape == "shuffled":
            plan[opening:] = plan[opening:][permutation((*key, "shuffle"), count - opening)]
        return plan

    def plan(self, prompt: PlannedPrompt, key: Key, new_tokens: int) -> Tensor:
        """A latent for each sentence of the document, the given ones too, as [sentences, d]."""
        count = self._plan_length(prompt, key, new_tokens)
        if not self.decoder.encoder:
            return progress_latents(count)
        before = self._latents(prompt.opening)
        after = self._latents(prompt.closing)
        if prompt.missing is not None:
            return torch.cat([before, prompt.missing.double(), after])
        if self.options.shape in ("empirical", "outline"):
            (uniform,) = uniforms((*key, "path"), 1)
            return _through(self.decoder.paths.draw(count, uniform), before, after)

        return self._bridge_plan(before, after, count, key)

    def sections(self, prompt: PlannedPrompt, key: Key, count: int) -> Tensor:
        """Each sentence's section, in the training document whose path is followed. Zeros leave them free."""
        assert self.decoder.outlines
        (uniform,) = uniforms((*key, "path"), 1)  # The same draw as in `plan`
        planned = self.decoder.outlines.draw(count, uniform)[:, 0].long()
        opening_sections = self.decoder.marks.numbers(prompt.opening)
        closing_sections = self.decoder.marks.numbers(prompt.closing)
        given_order = _order_of(opening_sections)
        planned_order = _order_of(planned[: len(opening_sections) + 1].tolist())
        if given_order == planned_order[: len(given_order)] and not any(closing_sections):
            return planned
        self.tell("The given sections do not fit a planned outline, so the decoder chooses the others itself.")
        return torch.zeros_like(planned)

    def feed(self, batch: Batch, start: Start) -> DecodeState:
        """Start decoding, with a plan for each row. The rows of one prompt then differ, so each has its own context."""
        decoder = self.decoder
        prompts = []
        keys = []
        paths = []
        sections = []
        for prompt, prompt_keys in zip(batch.prompts, batch.keys, strict=True):
            assert isinstance(prompt, PlannedPrompt)
            for key in prompt_keys:
                path = self.plan(prompt, key, batch.new_tokens)
                prompts.append(prompt)
                keys.append([key])
                paths.append(path)
                if self.shape == "outline":
                    sections.append(self.sections(prompt, key, len(path)))
        self._latents_of.clear()

        texts = [prompt.ids for prompt in prompts]
        lengths = [len(path) for path in paths]
        stops = [self.stop(prompt, length) for prompt, length in zip(prompts, lengths, strict=True)]
        run_out_after = lengths
        pace = None
        if self.options.force_length:
            run_out_after = [NEVER] * len(paths)
            finished = [ids.count(decoder.marks.boundary) for ids in texts]
            planned = [length - count for length, count in zip(lengths, finished, strict=True)]
            pace = Pace(finished, planned, batch.new_tokens, decoder.spec.sentence_tokens, decoder.lm.device)
        plans = Plans.of(paths, run_out_after, decoder.lm.device, sections)
        rows = Batch(batch.lm, texts, keys, batch.new_tokens, list(prompts))
        return PlannedState(decoder, start, rows, plans, stops, pace)

    def stop(self, prompt: PlannedPrompt, count: int) -> int:
        """After how many boundaries the writing is stopped, since the rest of the document is given."""
        if self.decoder.spec.conditioning == "ilm":  # Its context holds the sentences after the blank too.
            return count
        if prompt.closing or self.options.infill:
            return count - len(prompt.closing)
        return NEVER

    def _closing(self, prompt: PlannedPrompt, ids: Ids) -> Outline:
        """The given ending. The decoder's last token may have opened the section that it falls in."""
        marks = self.decoder.marks
        openings = {}
        if prompt.closing and ids and ids[-1] in marks.tags:
            openings[0] = marks.sections[marks.tags.index(ids[-1])]
        openings.update(prompt.closing.openings)
        return Outline(prompt.closing.sentences, openings)

    def document(self, prompt: PlannedPrompt, ids: Ids, ended: bool) -> tuple[Outline, str]:
        """The whole document, and what a sample's `text` is: a blank's filling, or else all that follows the prompt."""
        marks = self.decoder.marks
        whole = marks.outline(prompt.ids + ids) if prompt.is_unfinished else prompt.opening + marks.outline(ids)
        if prompt.closing and whole.sentences and not ended and is_unfinished(whole.sentences[-1]):
            whole.sentences[-1] += "…"
        written = whole.sentences[len(prompt.opening) :]
        whole += self._closing(prompt, ids)
        if self.options.infill:
            return whole, spacing.joined(written)
        unit = self.decoder.spec.unit
        return whole, whole.shown(unit).removeprefix(prompt.opening.shown(unit))

    def finish(self, sample: Sample, prompt: PlannedPrompt) -> PlannedSample:
        """The sample with its document. A warning tells where that is not as it was asked for."""
        if not sample.ended and not self.options.force_length:
            self.tell("A document ran out of tokens before its end. Raise --max_new_tokens, or train its decoder more.")
        whole, text = self.document(prompt, sample.token_ids, sample.ended)
        if prompt.count and sample.ended and abs(len(whole) - prompt.count) > prompt.count / 4:
            self.tell("A document missed the asked number of sentences by over a quarter. Train its decoder more.")
        sections = []
        for name, span in whole.spans():
            sections.append(Section(name=name, sentences=[whole.sentences[index] for index in span]))
        attributes: dict[str, Any] = dict(vars(sample), text=text)
        return PlannedSample(**attributes, document=whole.shown(self.decoder.spec.unit), sections=sections)


def planning(decoder: Decoder, **options: Any) -> tuple[Planner, Generator]:
    """A plan, and a generator with it as its one guide. The keywords are those of `PlanOptions` and `Options`."""
    plan_fields = {plan_field.name for plan_field in fields(PlanOptions)}
    for_plan = {}
    for_generator: dict[str, Any] = {"temperature": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
    for name, value in options.items():
        if name in plan_fields:
            for_plan[name] = value
        else:
            for_generator[name] = value
    planner = Planner(decoder, PlanOptions(**for_plan))
    return planner, Generator(decoder.lm, [Weighted(planner)], Options(**for_generator))
