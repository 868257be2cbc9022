"""A ban as a guide, and as a `transformers.LogitsProcessor`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from steerlet.generation.contract import Batch, Start, Wrapper
from steerlet.generation.generator import Sample
from steerlet.generation.options import Options
from steerlet.generation.prompts import Prompt
from steerlet.guides.bans.phrases import Phrases, Place
from steerlet.guides.bans.vocabulary import BanVocabulary, State
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids, Tokens

# For a token that completes a banned word, which must then go on into a longer one. Were it free, the LM would reach
# for the word as often as ever, and be forced to misspell it.
_NATS_FOR_A_LONGER_WORD = 10.0
_MOST_BYTES_OF_A_CHARACTER = 4
_SPARE_TOKENS = 8  # Enough for two characters, at a token for each byte


@lru_cache(4)
def _vocabulary(words: tuple[str, ...], tokens: Tokens) -> BanVocabulary:
    return BanVocabulary(Phrases(words), tokens)


def _among(ids: Tensor, logits: Tensor) -> Tensor:
    """Those tokens that the LM has a logit for, on its device. A tokenizer may know more."""
    return ids[ids < logits.shape[1]].to(logits.device)


def _masked(logits: Tensor, vocabulary: BanVocabulary, states: Sequence[State], nats: float) -> Tensor:
    """`logits` [rows, vocabulary], changed in place: banned tokens are out, and completing ones lose `nats`."""
    rows_by_state = defaultdict(list)
    for row, state in enumerate(states):
        rows_by_state[state].append(row)
    for state, row_numbers in rows_by_state.items():
        rows = torch.tensor(row_numbers, device=logits.device)[:, None]
        mask = vocabulary.mask(state)
        logits[rows, _among(mask.banned, logits)] = -torch.inf
        logits[rows, _among(mask.completing, logits)] -= nats
    return logits


def _state_after(phrases: Phrases, tokens: Tokens, context: Ids) -> State:
    """The state that holds the phrases which a context has begun and not finished.

    Only the context's end is read. It may take more tokens where spaces and marks stretch a phrase.
    """
    count = _MOST_BYTES_OF_A_CHARACTER * phrases.longest + _SPARE_TOKENS  # A token for each byte
    text = tokens.decode(context[-count:])
    while count < len(context) and not phrases.spans_longest(text):
        count *= 2
        text = tokens.decode(context[-count:])
    return State(Place(phrases.left_open(text)))


def _next_state(vocabulary: BanVocabulary, state: State, token: int) -> State:
    """The state after a token. After a banned one, which a row may be fed once it is past its end, it is new."""
    following = vocabulary.after(state, token)
    return State() if following is None else following


class _Banning(Wrapper):
    """The `DecodeState` of a ban: it follows each row's text, and masks the inner state's logits."""

    def __init__(self, inner: DecodeState, vocabulary: BanVocabulary, batch: Batch) -> None:
        super().__init__(inner)
        self.vocabulary = vocabulary
        self.states: list[State] = []
        for context in batch.contexts:
            self.states += [_state_after(vocabulary.phrases, batch.lm.tokens, context)] * batch.copies

    def logits(self) -> Tensor:
        return _masked(self.inner.logits(), self.vocabulary, self.states, _NATS_FOR_A_LONGER_WORD)

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        pairs = zip(self.states, tokens.tolist(), strict=True)
        self.states = [_next_state(self.vocabulary, state, token) for state, token in pairs]

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        self.states = [self.states[row] for row in rows.tolist()]


class Ban:
    """The guide that keeps some words and phrases out of every text."""

    name = "ban"

    def __init__(self, words: Sequence[str]) -> None:
        self.fingerprint = tuple(words)

    def attach(self, lm: FrozenLM, options: Options) -> None:
        self.tokens = lm.tokens
        self.vocabulary = _vocabulary(self.fingerprint, lm.tokens)

    def constrain(self, batch: Batch, start: Start) -> DecodeState:
        return _Banning(start(batch), self.vocabulary, batch)

    def settled(self, text: str) -> str:
        """The part of a growing text that may be streamed, since `finish` will never cut it."""
        return self.vocabulary.phrases.settled(text)

    def finish(self, sample: Sample, prompt: Prompt) -> Sample:
        """The sample up to its first banned phrase. A length limit or a stop string may cut a word down to one."""
        text = self.vocabulary.phrases.before_first(sample.text)
        if text == sample.text:
            return sample
        ids = sample.token_ids
        while not text.startswith(self.tokens.decode(ids, prompt.ids)):
            ids = ids[:-1]
        return replace(sample, text=text, token_ids=ids)


class BanProcessor(LogitsProcessor):
    """A ban for the `generate` of `transformers`.

    It keeps no state, and cannot know when a text will end, so it never lets a token complete a banned word.
    """

    def __init__(self, words: Sequence[str], tokenizer: Any) -> None:
        self.tokens = Tokens(tokenizer)
        self.vocabulary = BanVocabulary(Phrases(words), self.tokens)

    def _ends_within_a_character(self, ids: Ids) -> bool:
        return self.tokens.decode(ids[-_SPARE_TOKENS:]).endswith("\ufffd")

    def _state(self, ids: Ids) -> State:
        """A row's state: that of its text up to the last whole character, followed through the tokens after that."""
        cut = len(ids)
        while cut > 0 and self._ends_within_a_character(ids[:cut]):
            cut -= 1
        state = _state_after(self.vocabulary.phrases, self.tokens, ids[:cut])
        for token in ids[cut:]:
            state = _next_state(self.vocabulary, state, token)
        return state

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        states = [self._state(ids) for ids in input_ids.tolist()]
        return _masked(scores.clone(), self.vocabulary, states, torch.inf)
