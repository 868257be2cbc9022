"""A plan for a frozen LM. It writes candidates for each sentence, and one is chosen by the density of its latent.

The encoder reads text, so the writer may be any LM.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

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
_CANDIDATES = 16
_CANDIDATES_FOR_A_BLANK = 32
_TOKENS_FOR_A_SENTENCE = 48
_CHARACTERS_QUOTED = 40  # Of a prompt, in a message


@dataclass
class _Draft:
    """A document that is being written.

    Attributes:
        opening: The text that the LM continues, unless it is in a chat.
        before: The sentences so far, both given and written.
        begun: The start of the next sentence, where the prompt ends within one.
        after: The given sentences that are to end the document.
        count: How many sentences it is to have in all.
        text: What has been written.
        scores: Each scorer's sum over the chosen sentences.
        is_cut: Whether a sentence had to be taken unfinished.
        ruled_out: Whether guides ruled out every candidate for a sentence.
    """

    prompt: Prompt
    opening: str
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
        if before_stop(self.text, params.stop) != self.text:
            return True
        if params.is_dropped and params.is_dropped():
            return True
        return self.ruled_out or len(self.before) + len(self.after) >= self.count

    def fits(self, sentences: Sequence[str]) -> list[bool]:
        """Whether each candidate repeats no phrase of the document, and opens no quotation that it leaves open.

        The density rewards repetition, and cannot see that no later sentence may close a quotation.
        """
        others = self.before + self.after
        used_phrases = phrases(others)
        begun_phrases = phrases([self.begun])
        is_in_quotation = spacing.leaves_a_quotation_open("".join(others))
        verdicts = []
        for sentence in sentences:
            is_new = used_phrases.isdisjoint(phrases([sentence]) - begun_phrases)
            opens_quotation = not is_in_quotation and spacing.leaves_a_quotation_open(sentence)
            verdicts.append(is_new and not opens_quotation)
        return verdicts


class _Row(NamedTuple):
    """A candidate in decoding: the text that its sentence had begun with, its context, and its tokens so far."""

    begun: str
    context: Ids
    ids: Ids


class _Sentence(NamedTuple):
    """The sentence that a candidate holds, and whether it is finished."""

    text: str
    is_whole: bool


class _OneSentence(Wrapper):
    """Decodes one sentence in each row. A row may not end before its sentence does, and ends once it begins another."""

    def __init__(self, inner: DecodeState, batch: Batch, splitter: Splitter, begun: list[str]) -> None:
        super().__init__(inner)
        self.lm = batch.lm
        self.splitter = splitter
        self.rows: list[_Row] = []
        for start, context in zip(begun, batch.contexts, strict=True):
            self.rows += [_Row(start, context, [])] * batch.copies

    def _may_end(self, text: str) -> bool:
        if not text.strip():
            return False
        return self.splitter.unit == "section" or spacing.ends_a_sentence(text.rstrip())

    def logits(self) -> Tensor:
        logits = self.inner.logits()
        stops = self.lm.stops
        if not stops:
            return logits
        for index, row in enumerate(self.rows):
            text = self.lm.tokens.decode(row.ids, row.context)
            if len(self.splitter.pieces(row.begun + text)) > 1:
                logits[index] = -torch.inf
                logits[index, stops[0]] = 0
            elif not self._may_end(text):
                logits[index, stops] = -torch.inf
        return logits

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        # Rows that were copied share a list, so each gets a new one.
        self.rows = [row._replace(ids=[*row.ids, token]) for row, token in zip(self.rows, tokens.tolist(), strict=True)]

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
        self.encoder = encoder
        self.options = options
        self.splitter = encoder.splitter
        self.tell = Once()
        candidates = _CANDIDATES_FOR_A_BLANK if options.infill else _CANDIDATES
        self.preferences = Preferences(candidates=candidates, new_tokens=_TOKENS_FOR_A_SENTENCE)
        # Scorers are given a prompt's tokens alone, so each one's draft is found by the identity of that list.
        self._drafts: dict[int, _Draft] = {}

    @property
    def fingerprint(self) -> str:
        return self.encoder.fingerprint

    def attach(self, lm: FrozenLM, options: Options) -> None:
        if options.resample != "whole":
            raise UserError("a plan with no decoder chooses whole sentences. Leave out --resample.")
        candidates = options.candidates or self.preferences.candidates
        if self.options.infill and candidates > options.rows_on(lm.device.type):
            raise UserError("a blank's candidates are compared with each other. Raise --batch_size to their number.")
        self.lm = lm

    def _draft_of_blank(self, prompt: Prompt) -> _Draft:
        name = f"the prompt {prompt.text[:_CHARACTERS_QUOTED]!r}"
        opening, closing = sides_of_blank(prompt.text, name, self.splitter.unit)
        before = self.splitter.pieces(opening)
        after = self.splitter.pieces(closing)
        count = len(before) + self.options.sentences_in_blank + len(after)
        return _Draft(prompt, opening=opening.rstrip(" "), before=before, begun="", after=after, count=count)

    def _draft(self, prompt: Prompt) -> _Draft:
        """A prompt's document before anything is written."""
        if self.options.infill:
            return self._draft_of_blank(prompt)
        if BLANK.search(prompt.text):
            self.tell("A prompt with ___ is continued as it is. To fill its blank, add --infill.")
        before = [] if prompt.is_chat else self.splitter.pieces(prompt.text)
        after = self.splitter.pieces(self.options.last or "")
        count = self.options.sentences
        if count and count < len(before) + len(after):
            quoted = repr(prompt.text[:_CHARACTERS_QUOTED])
            raise UserError(f"over {count} sentences are given with {quoted}. Raise --sentences.")
        begun = ""
        if before and is_unfinished(prompt.text):
            begun = before.pop()
            if prompt.text[-1].isspace():  # The splitter has stripped it.
                begun += " "
        if count is None:
            median = self.encoder.dynamics.length(0.5)
            count = max(median, len(before) + len(after) + 1)
        return _Draft(prompt, opening=prompt.text, before=before, begun=begun, after=after, count=count)

    def _next_prompt(self, draft: _Draft) -> Prompt:
        """The prompt for a draft's next sentence. A text, or a chat's reply, that outgrows the LM loses its start."""
        prompt = draft.prompt
        params = prompt.params
        assert params
        tokens = self.lm.tokens
        if prompt.is_chat:
            conversation = prompt.ids
            (ids,) = tokens.continuations([draft.text])
        else:
            conversation = []
            (ids,) = tokens.encode([draft.opening + draft.text], reads_special=True)
        if self.lm.limit:
            needed = len(tokens.start) + len(conversation) + len(ids) + params.new_tokens + 1
            ids = ids[max(needed - self.lm.limit, 0) :]
        # Each sentence has random keys of its own. Stop strings are looked for in the whole text, by `is_done`.
        params = replace(params, row=integer(params.row, len(draft.before)), stop=())
        return replace(prompt, ids=conversation + ids, as_asked=copy.copy(prompt.as_asked), params=params)

    def _sentence(self, draft: _Draft, candidate: str) -> _Sentence:
        pieces = self.splitter.pieces(draft.begun + candidate)
        if not pieces:
            return _Sentence("", is_whole=False)
        is_whole = len(pieces) > 1 or self.splitter.unit == "section" or spacing.ends_a_sentence(pieces[0])
        return _Sentence(pieces[0], is_whole)

    def _law(self, draft: _Draft) -> MultivariateNormal:
        """The distribution of the next sentence's latent."""
        place = len(draft.before)
        next_given = draft.count - len(draft.after)
        sentences = dict(enumerate(draft.before))
        sentences.update(enumerate(draft.after, next_given))
        # Given the ends and the neighbours, a bridge owes nothing to the other sentences.
        relevant = {at: sentences[at] for at in (0, place - 1, next_given, draft.count - 1) if at in sentences}
        latents = self.encoder.encode(list(relevant.values()))
        return self.encoder.dynamics.law(place, draft.count, dict(zip(relevant, latents, strict=True)))

    def constrain(self, batch: Batch, start: Start) -> DecodeState:
        begun = [self._drafts[id(prompt.for_scorers)].begun for prompt in batch.prompts]
        return _OneSentence(start(batch), batch, self.splitter, begun)

    def weigh(self, tokens: Tokens, prompts: list[Ids], continuations: list[list[Ids]]) -> Tensor:
        """Each candidate's score, as [prompts, candidates]."""
        rows = []
        for prompt, group in zip(prompts, continuations, strict=True):
            draft = self._drafts[id(prompt)]
            sentences = [self._sentence(draft, tokens.decode(ids, prompt)) for ids in group]
            texts = [sentence.text for sentence in sentences]
            scores = self._law(draft).log_prob(self.encoder.encode(texts).double())
            if self.options.infill:
                scores = consensus(texts, scores)
            is_whole = torch.tensor([sentence.is_whole for sentence in sentences])
            is_usable = is_whole & torch.tensor(draft.fits(texts))
            rows.append(scores.masked_fill(~is_usable, torch.inf))  # +inf is no score, and such a candidate comes last.
        return torch.stack(rows)

    def _gap(self, text: str, sentence: str) -> str:
        """What goes between a text and its next sentence."""
        if not text or text[-1].isspace():
            return ""
        if self.splitter.unit == "section":
            return "\n"
        return spacing.gap(text, sentence)

    def _extend(self, draft: _Draft, chosen: Sample) -> None:
        """Add the chosen candidate's sentence to the draft."""
        sentence, is_whole = self._sentence(draft, chosen.text)
        if not is_whole:
            self.tell("No candidate for a sentence was finished. Raise --max_new_tokens, which limits each sentence.")
            sentence += "…"
            draft.is_cut = True
        if draft.begun:
            draft.text += sentence.removeprefix(draft.begun)
        elif draft.prompt.is_chat or self.options.infill:  # The text stands alone, as a reply or a filling.
            draft.text += self._gap(draft.text, sentence) + sentence
        else:
            draft.text += self._gap(draft.opening + draft.text, sentence) + sentence
        draft.before.append(sentence)
        draft.begun = ""
        draft.ruled_out = chosen.ruled_out  # type: ignore[attr-defined]
        for name, score in chosen.scores.items():
            draft.scores[name] = draft.scores.get(name, 0) + score

    def _sample(self, draft: _Draft) -> PlannedSample:
        """A finished draft as an output. Its text has the given ending too, unless it fills a blank."""
        prompt = draft.prompt
        assert prompt.params
        text = draft.text
        if not self.options.infill:
            opening = "" if prompt.is_chat else draft.opening
            for sentence in draft.after:
                text += self._gap(text if text else opening, sentence) + sentence
        text = before_stop(text, prompt.params.stop)
        sentences = draft.before + draft.after
        return PlannedSample(
            prompt=prompt.text,
            text=text,
            token_ids=self.lm.tokens.encode([text])[0],
            scores=draft.scores,
            ended=not draft.is_cut,
            ruled_out=draft.ruled_out,
            document=Outline(sentences).shown(self.splitter.unit),
            sections=[Section(name=None, sentences=sentences)],
        )

    def compose(self, prompts: Sequence[Prompt], write: Callable[[list[Prompt]], Iterator[Sample]]) -> Iterator[Sample]:
        """Each prompt's document. Every round has `write` choose one more sentence for each that is unfinished."""
        all_drafts = [self._draft(prompt) for prompt in prompts]
        for start in range(0, len(all_drafts), _DOCUMENTS_AT_ONCE):
            drafts = all_drafts[start : start + _DOCUMENTS_AT_ONCE]
            while True:
                unfinished = [draft for draft in drafts if not draft.is_done]
                if not unfinished:
                    break
                next_prompts = [self._next_prompt(draft) for draft in unfinished]
                self._drafts = {}
                for prompt, draft in zip(next_prompts, unfinished, strict=True):
                    self._drafts[id(prompt.for_scorers)] = draft
                for draft, chosen in zip(unfinished, list(write(next_prompts)), strict=True):
                    self._extend(draft, chosen)
            yield from map(self._sample, drafts)
