"""From what the user gives of a document to a plan for each sample, and from a sample's tokens back to a document."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import groupby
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

_TOKENS_PER_ROW = 512


@dataclass(frozen=True)
class PlannedPrompt(Prompt):
    """The given sentences, and how many there are to be in all. An unfinished opening's last sentence is continued.

    `missing` has latents for the sentences between, in place of a plan.
    """

    opening: Outline
    closing: Outline
    is_unfinished: bool
    count: int | None
    missing: Tensor | None = None


def _through(path: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """A path that starts with `before` and ends with `after`. The shift that each needs fades toward the other end."""
    start, end = len(before), len(path) - len(after)
    first = before[-1] - path[start - 1] if len(before) else torch.zeros_like(path[0])
    last = after[0] - path[end] if len(after) else torch.zeros_like(path[0])
    shares = torch.linspace(0, 1, end - start + 2, dtype=path.dtype)[1:-1, None]
    return torch.cat([before, path[start:end] + first.lerp(last, shares), after])


@dataclass(frozen=True)
class Planner:
    """A decoder as a guide. It serves that decoder's own LM."""

    decoder: Decoder
    options: PlanOptions
    tell: Once = field(default_factory=Once)
    name = "plan"

    def __post_init__(self) -> None:
        kind, o = self.decoder.spec.conditioning, self.options
        if kind == "ilm" and (not o.infill or (o.sentences or 1) > 1):
            raise UserError("this decoder was trained to fill one blank with one sentence. Give it --infill.")
        if o.plan_shape == "outline" and o.infill:
            raise UserError("an outline is for a whole document, and --infill fills a blank. Leave out --plan_shape.")
        if o.plan_shape == "outline" and not self.decoder.outlines:
            raise UserError("this decoder has no outlines. Train a new one, on sentences in named sections.")
        if o.sentences and not (self.decoder.conditioning.has_plan or o.infill or o.last or self.shape == "outline"):
            raise UserError(f"a decoder with {kind!r} conditioning has no plan, so it cannot be asked for --sentences.")

    @property
    def shape(self) -> PlanShape:
        """A baseline follows an outline only if it is asked to."""
        o, decoder = self.options, self.decoder
        is_usual = o.shape == "empirical" and not o.plan_shape
        return "outline" if is_usual and decoder.outlines and decoder.encoder else o.shape

    @property
    def fingerprint(self) -> str:
        return self.decoder.fingerprint

    @property
    def preferences(self) -> Preferences:
        room = {"row_tokens": _TOKENS_PER_ROW, "context_tokens": self.decoder.spec.max_tokens}
        return Preferences(new_tokens=self._usual_tokens(), is_random=True, **room)  # type: ignore[arg-type]

    def _usual_tokens(self) -> int:
        """Room enough for the plan, since sentences vary in length."""
        o, spec = self.options, self.decoder.spec
        if o.force_length and not o.sentences:
            return spec.max_tokens
        count = o.sentences or (1 if o.infill else int(self.decoder.dynamics.lengths.max()))
        return round(spec.sentence_tokens * (count if o.force_length else 1.5 * count + 4))

    def _parsed(self, text: str) -> Outline:
        return self.decoder.splitter.parse(text, self.decoder.spec.sections)

    def prompt(self, text: str, number: int) -> PlannedPrompt:
        o = self.options
        if o.infill:
            return self.between(
                text, *map(self._parsed, sides_of_blank(text, f"prompt {number}", self.decoder.spec.unit))
            )
        opening, closing = self._opened(self._parsed(text)), self._parsed(o.last or "")
        goes_on = bool(opening) and is_unfinished(text)
        if BLANK.search(text):
            notice(f"Prompt {number} is continued as it is. To fill its blank, add --infill.")
        if o.sentences and o.sentences < len(opening) + len(closing):
            raise UserError(f"over {o.sentences} sentences are already given with prompt {number}. Raise --sentences.")
        ids = [token for sentence in self.decoder.marks.spelled(opening) for token in sentence]
        return PlannedPrompt(text, ids[:-1] if goes_on else ids, opening, closing, goes_on, o.sentences)

    def between(self, text: str, before: Outline, after: Outline) -> PlannedPrompt:
        marks, before = self.decoder.marks, self._opened(before)
        if self.decoder.spec.conditioning == "ilm":
            ids = marks.question(marks.spelled(before), marks.spelled(after))
        else:
            ids = [token for sentence in marks.spelled(before) for token in sentence]
        return PlannedPrompt(text, ids, before, after, False, len(before) + (self.options.sentences or 1) + len(after))

    def _opened(self, outline: Outline) -> Outline:
        """A document starts with a tag, as it did in training."""
        first = dict(enumerate(self.decoder.spec.sections[: bool(outline)]))
        return Outline(outline.sentences, {**first, **outline.openings})

    @cached_property
    def _known(self) -> dict[tuple[str, ...], Tensor]:
        return {}

    def _encoded(self, outline: Outline) -> Tensor:
        assert self.decoder.encoder
        if (key := tuple(outline.sentences)) not in self._known:
            self._known[key] = self.decoder.encoder.encode(outline.sentences).double()
        return self._known[key]

    def plan(self, prompt: PlannedPrompt, key: Key, new_tokens: int) -> Tensor:
        """A latent for each sentence of the document, the given ones too."""
        o, decoder, given = self.options, self.decoder, len(prompt.opening) + len(prompt.closing)
        count = prompt.count
        if count is None and o.force_length:
            count = given + max(round(LATENTS_PER_SENTENCE * new_tokens / decoder.spec.sentence_tokens), 1)
        elif count is None:
            count = max(decoder.dynamics.length(uniforms((*key, "length"), 1)[0]), given + 1)
        if not decoder.encoder:
            return progress_latents(count)
        before, after, size = self._encoded(prompt.opening), self._encoded(prompt.closing), decoder.spec.latent_size
        if prompt.missing is not None:
            return torch.cat([before, prompt.missing.double(), after])
        if o.shape in ("empirical", "outline"):
            return _through(decoder.paths.draw(count, uniforms((*key, "path"), 1)[0]), before, after)
        first, last = decoder.dynamics.ends(
            torch.from_numpy(normals((*key, "ends"), 2 * size)),
            before[0] if len(before) else None,
            after[-1] if len(after) else None,
        )
        before, after = before if len(before) else first[None], after if len(after) else last[None]
        steps = count - len(before) - len(after) + 1
        noise = torch.from_numpy(normals((*key, "bridge"), max(steps, 1) * size)).view(-1, size)
        between = decoder.dynamics.bridge(before[-1], after[0], noise * o.plan_noise * (o.shape != "straight"))
        plan, fixed = torch.cat([before, between[1:-1], after]), len(prompt.opening)
        plan = plan[-count:] if prompt.closing else plan[:count]
        if o.shape == "constant":
            plan[fixed:] = before[-1]
        elif o.shape == "shuffled":
            plan[fixed:] = plan[fixed:][permutation((*key, "shuffle"), count - fixed)]
        return plan

    def sections(self, prompt: PlannedPrompt, key: Key, count: int) -> Tensor:
        """Each sentence's section, in the training document whose path is followed."""
        assert self.decoder.outlines
        due = self.decoder.outlines.draw(count, uniforms((*key, "path"), 1)[0])[:, 0].long()
        opened, closed = map(self.decoder.marks.numbers, (prompt.opening, prompt.closing))
        given, planned = ([one for one, _ in groupby(own)] for own in (opened, due[: len(opened) + 1].tolist()))
        if given == planned[: len(given)] and not any(closed):
            return due
        self.tell("The given sections do not fit a planned outline, so the decoder chooses the others itself.")
        return torch.zeros_like(due)

    def feed(self, batch: Batch, start: Start) -> DecodeState:
        decoder, new_tokens, is_forced = self.decoder, batch.new_tokens, self.options.force_length
        rows: list[Any] = [(one, key) for one, own in zip(batch.prompts, batch.keys, strict=True) for key in own]
        paths = [self.plan(prompt, key, new_tokens) for prompt, key in rows]
        self._known.clear()
        outlined = zip(rows, paths, strict=True) if self.shape == "outline" else ()
        sections = [self.sections(prompt, key, len(path)) for (prompt, key), path in outlined]
        plans = Plans.of(paths, [NEVER if is_forced else len(path) for path in paths], decoder.lm.device, sections)
        stops = [self.stop(prompt, len(path)) for (prompt, _), path in zip(rows, paths, strict=True)]
        texts, pace = [prompt.ids for prompt, _ in rows], None
        if is_forced:
            given = [ids.count(decoder.marks.boundary) for ids in texts]
            planned = [len(path) - count for path, count in zip(paths, given, strict=True)]
            pace = Pace(given, planned, new_tokens, decoder.spec.sentence_tokens, decoder.lm.device)
        each = Batch(batch.lm, texts, [[key] for _, key in rows], new_tokens, [prompt for prompt, _ in rows])
        return PlannedState(decoder, start, each, plans, stops, pace)

    def stop(self, prompt: PlannedPrompt, count: int) -> int:
        """After how many boundaries the writing is stopped, since the rest of the document is given."""
        if self.decoder.spec.conditioning == "ilm":  # Its context holds the sentences after the blank too.
            return count
        return count - len(prompt.closing) if prompt.closing or self.options.infill else NEVER

    def document(self, prompt: PlannedPrompt, ids: Ids, ended: bool) -> tuple[Outline, str]:
        """The whole document, and what a sample's `text` is: a blank's filling, or else all that follows the prompt."""
        marks, unit = self.decoder.marks, self.decoder.spec.unit
        whole = marks.outline(prompt.ids + ids) if prompt.is_unfinished else prompt.opening + marks.outline(ids)
        if prompt.closing and whole.sentences and not ended and is_unfinished(whole.sentences[-1]):
            whole.sentences[-1] += "…"
        written = whole.sentences[len(prompt.opening) :]
        # The decoder may have opened the section that the given ending falls in.
        tag = {0: marks.sections[marks.tags.index(ids[-1])]} if ids and ids[-1] in marks.tags and prompt.closing else {}
        whole += Outline(prompt.closing.sentences, {**tag, **prompt.closing.openings})
        if self.options.infill:
            return whole, spacing.joined(written)
        return whole, whole.shown(unit).removeprefix(prompt.opening.shown(unit))

    def finish(self, sample: Sample, prompt: PlannedPrompt) -> PlannedSample:
        if not sample.ended and not self.options.force_length:
            self.tell("A document ran out of tokens before its end. Raise --max_new_tokens, or train its decoder more.")
        whole, text = self.document(prompt, sample.token_ids, sample.ended)
        if prompt.count and sample.ended and abs(len(whole) - prompt.count) > prompt.count / 4:
            self.tell("A document missed the asked number of sentences by over a quarter. Train its decoder more.")
        sections = [Section(name=name, sentences=[whole.sentences[i] for i in span]) for name, span in whole.spans()]
        shown = whole.shown(self.decoder.spec.unit)
        return PlannedSample(**{**vars(sample), "text": text}, document=shown, sections=sections)


def planning(decoder: Decoder, **options: Any) -> tuple[Planner, Generator]:
    """A generator with a plan as its one guide. The keywords are those of `PlanOptions` and `Options`."""
    own = {one.name: options.pop(one.name) for one in fields(PlanOptions) if one.name in options}
    planner, options = (
        Planner(decoder, PlanOptions(**own)),
        {"temperature": 1.0, "min_p": 0.0, "repetition_penalty": 1.0, **options},
    )
    return planner, Generator(decoder.lm, [Weighted(planner)], Options(**options))
