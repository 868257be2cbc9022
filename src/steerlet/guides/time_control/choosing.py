"""A plan for a frozen LM. It writes candidates for each sentence, and one is chosen by the density of its latent.

The encoder reads text, so the writer may be any LM.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal

from steerlet import spacing
from steerlet.console import Once
from steerlet.data.outline import Outline, Splitter
from steerlet.errors import UserError
from steerlet.generation.contract import Batch, Preferences, Start, Wrapper
from steerlet.generation.generator import Sample
from steerlet.generation.options import Options
from steerlet.generation.prompts import Prompt
from steerlet.generation.stopping import before_stop
from steerlet.guides.time_control.documents import BLANK, PlannedSample, Section, is_unfinished, sides_of_blank
from steerlet.guides.time_control.encoder import Encoder
from steerlet.guides.time_control.overlap import consensus, phrases
from steerlet.guides.time_control.settings import PlanOptions
from steerlet.keys import integer
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids, Tokens

_DOCUMENTS_AT_ONCE = 64


@dataclass
class _Draft:
    """A document on its way. `begun` is the start of its next sentence, where the prompt ends within one."""

    prompt: Prompt
    opening: str  # What the LM continues, unless it is in a chat
    before: list[str]
    begun: str
    after: list[str]
    count: int
    text: str = ""
    scores: dict[str, float] = field(default_factory=dict)
    is_cut: bool = False
    ruled_out: bool = False

    @property
    def is_done(self) -> bool:
        params = self.prompt.params
        assert params
        is_stopped = before_stop(self.text, params.stop) != self.text or (params.is_dropped and params.is_dropped())
        return bool(is_stopped or self.ruled_out or len(self.before) + len(self.after) >= self.count)

    def fits(self, sentences: Sequence[str]) -> list[bool]:
        """The density rewards repetition, and cannot see that no later sentence may close a quotation."""
        given = self.before + self.after
        used, is_open = phrases(given), spacing.leaves_a_quotation_open("".join(given))
        return [
            used.isdisjoint(phrases([one]) - phrases([self.begun]))
            and (is_open or not spacing.leaves_a_quotation_open(one))
            for one in sentences
        ]


class _OneSentence(Wrapper):
    """A row may not end before its sentence does, and ends once it has begun another."""

    def __init__(self, inner: DecodeState, batch: Batch, splitter: Splitter, begun: list[str]) -> None:
        super().__init__(inner)
        self.lm, self.splitter = batch.lm, splitter
        pairs = zip(begun, batch.contexts, strict=True)
        self.rows = [(start, context, list[int]()) for start, context in pairs for _ in range(batch.copies)]

    def logits(self) -> Tensor:
        logits, stops = self.inner.logits(), self.lm.stops
        for row, (begun, context, ids) in enumerate(self.rows if stops else ()):
            text = self.lm.tokens.decode(ids, context)
            if len(self.splitter.pieces(begun + text)) > 1:
                logits[row] = -torch.inf
                logits[row, stops[0]] = 0
            elif not (text.strip() and (self.splitter.unit == "section" or spacing.ends_a_sentence(text.rstrip()))):
                logits[row, stops] = -torch.inf
        return logits

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        self.rows = [(*start, [*ids, token]) for (*start, ids), token in zip(self.rows, tokens.tolist(), strict=True)]  # type: ignore[misc]

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        self.rows = [self.rows[row] for row in rows.tolist()]


class FrozenPlanner:
    """An encoder as a plan. A sentence's score is the log-density of its latent, given the others.

    A blank has one right answer, so its filling is the candidate that agrees best with the dense ones.
    """

    name = "plan"

    def __init__(self, encoder: Encoder, options: PlanOptions) -> None:
        if options.force_length or options.plan_shape or options.plan_noise != 1:
            raise UserError("force_length, plan_shape and plan_noise need a decoder, and this plan is an encoder.")
        self.encoder, self.options, self.splitter, self.tell = encoder, options, encoder.splitter, Once()
        self.preferences = Preferences(candidates=32 if options.infill else 16, new_tokens=48)
        # Scorers are given a prompt's tokens alone, so each one's draft is found by the identity of that list.
        self._drafts: dict[int, _Draft] = {}

    @property
    def fingerprint(self) -> str:
        return self.encoder.fingerprint

    def attach(self, lm: FrozenLM, options: Options) -> None:
        if options.resample != "whole":
            raise UserError("a plan with no decoder chooses whole sentences. Leave out --resample.")
        if self.options.infill and (options.candidates or self.preferences.candidates) > options.rows_on(
            lm.device.type
        ):
            raise UserError("a blank's candidates are compared with each other. Raise --batch_size to their number.")
        self.lm = lm

    def _draft(self, prompt: Prompt) -> _Draft:
        o, pieces = self.options, self.splitter.pieces
        if o.infill:
            opening, closing = sides_of_blank(prompt.text, f"the prompt {prompt.text[:40]!r}", self.splitter.unit)
            before, after = pieces(opening), pieces(closing)
            return _Draft(prompt, opening.rstrip(" "), before, "", after, len(before) + (o.sentences or 1) + len(after))
        if BLANK.search(prompt.text):
            self.tell("A prompt with ___ is continued as it is. To fill its blank, add --infill.")
        before, after = [] if prompt.is_chat else pieces(prompt.text), pieces(o.last or "")
        if o.sentences and o.sentences < len(before) + len(after):
            raise UserError(f"over {o.sentences} sentences are given with {prompt.text[:40]!r}. Raise --sentences.")
        begun = before.pop() + " " * prompt.text[-1].isspace() if before and is_unfinished(prompt.text) else ""
        count = o.sentences or max(self.encoder.dynamics.length(0.5), len(before) + len(after) + 1)
        return _Draft(prompt, prompt.text, before, begun, after, count)

    def _asked(self, draft: _Draft) -> Prompt:
        """A text that outgrows the LM's context loses its start, and a chat's reply does."""
        prompt, tokens, params = draft.prompt, self.lm.tokens, draft.prompt.params
        assert params
        kept, text = (prompt.ids, draft.text) if prompt.is_chat else ([], draft.opening + draft.text)
        (ids,) = tokens.continuations([text]) if prompt.is_chat else tokens.encode([text], reads_special=True)
        if self.lm.limit:
            ids = ids[max(len(tokens.start) + len(kept) + len(ids) + params.new_tokens + 1 - self.lm.limit, 0) :]
        own = replace(params, row=integer(params.row, len(draft.before)), stop=())
        return replace(prompt, ids=kept + ids, as_asked=copy.copy(prompt.as_asked), params=own)

    def _sentence(self, draft: _Draft, text: str) -> tuple[str, bool]:
        """The one that a candidate holds, and whether it is whole."""
        first, *more = self.splitter.pieces(draft.begun + text) or [""]
        return first, bool(first and (more or self.splitter.unit == "section" or spacing.ends_a_sentence(first)))

    def _law(self, draft: _Draft) -> MultivariateNormal:
        """Given the ends and the neighbours, a bridge owes nothing to the other sentences."""
        place, closing = len(draft.before), draft.count - len(draft.after)
        given = {**dict(enumerate(draft.before)), **dict(enumerate(draft.after, closing))}
        near = {at: given[at] for at in (0, place - 1, closing, draft.count - 1) if at in given}
        latents = self.encoder.encode(list(near.values()))
        return self.encoder.dynamics.law(place, draft.count, dict(zip(near, latents, strict=True)))

    def constrain(self, batch: Batch, start: Start) -> DecodeState:
        begun = [self._drafts[id(prompt.for_scorers)].begun for prompt in batch.prompts]
        return _OneSentence(start(batch), batch, self.splitter, begun)

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """A sentence that is unfinished or does not fit comes last."""
        rows = []
        for prompt, group in zip(prompts, continuations, strict=True):
            draft = self._drafts[id(prompt)]
            sentences, are_whole = zip(*(self._sentence(draft, tokens.decode(x, prompt)) for x in group), strict=True)
            scores = self._law(draft).log_prob(self.encoder.encode(list(sentences)).double())
            scores = consensus(sentences, scores) if self.options.infill else scores
            rows.append(scores.masked_fill(~(torch.tensor(are_whole) & torch.tensor(draft.fits(sentences))), torch.inf))
        return torch.stack(rows)

    def _gap(self, text: str, sentence: str) -> str:
        return (
            ""
            if text[-1:].isspace() or not text
            else "\n" * (self.splitter.unit == "section") or spacing.gap(text, sentence)
        )

    def _take(self, draft: _Draft, chosen: Sample) -> None:
        sentence, is_whole = self._sentence(draft, chosen.text)
        if not is_whole:
            self.tell("No candidate for a sentence was finished. Raise --max_new_tokens, which limits each sentence.")
            sentence, draft.is_cut = f"{sentence}…", True
        so_far = draft.text if draft.prompt.is_chat or self.options.infill else draft.opening + draft.text
        draft.text += sentence.removeprefix(draft.begun) if draft.begun else self._gap(so_far, sentence) + sentence
        draft.before, draft.begun, draft.ruled_out = [*draft.before, sentence], "", chosen.ruled_out  # type: ignore[attr-defined]
        draft.scores.update({name: draft.scores.get(name, 0) + score for name, score in chosen.scores.items()})

    def _sample(self, draft: _Draft) -> PlannedSample:
        prompt, text, sentences = draft.prompt, draft.text, draft.before + draft.after
        assert prompt.params
        for sentence in () if self.options.infill else draft.after:
            text += self._gap(text or draft.opening * (not prompt.is_chat), sentence) + sentence
        text, document = before_stop(text, prompt.params.stop), Outline(sentences).shown(self.splitter.unit)
        told: Any = {"document": document, "sections": [Section(name=None, sentences=sentences)]}
        ids = self.lm.tokens.encode([text])[0]
        return PlannedSample(prompt.text, text, ids, draft.scores, not draft.is_cut, ruled_out=draft.ruled_out, **told)

    def compose(self, prompts: Sequence[Prompt], write: Callable[[list[Prompt]], Iterator[Sample]]) -> Iterator[Sample]:
        drafts = list(map(self._draft, prompts))
        for start in range(0, len(drafts), _DOCUMENTS_AT_ONCE):
            some = drafts[start : start + _DOCUMENTS_AT_ONCE]
            while going := [draft for draft in some if not draft.is_done]:
                asked = list(map(self._asked, going))
                self._drafts = {id(one.for_scorers): draft for one, draft in zip(asked, going, strict=True)}
                for draft, chosen in zip(going, list(write(asked)), strict=True):
                    self._take(draft, chosen)
            yield from map(self._sample, some)
