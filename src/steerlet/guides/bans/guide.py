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
from steerlet.guides.bans.vocabulary import State, Vocabulary
from steerlet.lm.decoding import DecodeState
from steerlet.lm.frozen import FrozenLM
from steerlet.tokenization.tokens import Ids, Tokens

# For a token that completes a banned word, which must then go on into a longer one. Were it free, the LM would reach
# for the word as often as ever, and be forced to misspell it.
_NATS_FOR_A_LONGER_WORD = 10.0


@lru_cache(4)
def _vocabulary(words: tuple[str, ...], tokens: Tokens) -> Vocabulary:
    return Vocabulary(Phrases(words), tokens)


def _masked(logits: Tensor, vocabulary: Vocabulary, states: Sequence[State], nats: float) -> Tensor:
    by_state = defaultdict(list)
    for row, state in enumerate(states):
        by_state[state].append(row)
    for state, own in by_state.items():
        rows = torch.tensor(own, device=logits.device)[:, None]
        banned, ending = (ids[ids < logits.shape[1]].to(logits.device) for ids in vocabulary.verdicts(state))
        logits[rows, banned] = -torch.inf
        logits[rows, ending] -= nats
    return logits


def _open_after(phrases: Phrases, tokens: Tokens, context: Ids) -> frozenset[str]:
    """Only the context's end is read. It may take more tokens where spaces and marks stretch a phrase."""
    count = 4 * phrases.longest + 8  # A token for each byte
    text = tokens.decode(context[-count:])
    while count < len(context) and not phrases.spans_longest(text):
        count *= 2
        text = tokens.decode(context[-count:])
    return phrases.left_open(text)


class _Banning(Wrapper):
    def __init__(self, inner: DecodeState, vocabulary: Vocabulary, batch: Batch) -> None:
        super().__init__(inner)
        begun = (_open_after(vocabulary.phrases, batch.lm.tokens, context) for context in batch.contexts)
        self.vocabulary, self.states = vocabulary, [State(Place(own)) for own in begun for _ in range(batch.copies)]

    def logits(self) -> Tensor:
        return _masked(self.inner.logits(), self.vocabulary, self.states, _NATS_FOR_A_LONGER_WORD)

    def step(self, tokens: Tensor, added: Tensor | None = None) -> None:
        self.inner.step(tokens, added)
        pairs = zip(self.states, tokens.tolist(), strict=True)
        self.states = [self.vocabulary.after(state, token) or State() for state, token in pairs]  # Past its end

    def select(self, rows: Tensor) -> None:
        self.inner.select(rows)
        self.states = [self.states[row] for row in rows.tolist()]


class Ban:
    name = "ban"

    def __init__(self, words: Sequence[str]) -> None:
        self.fingerprint = tuple(words)

    def attach(self, lm: FrozenLM, options: Options) -> None:
        self.tokens, self.vocabulary = lm.tokens, _vocabulary(self.fingerprint, lm.tokens)

    def constrain(self, batch: Batch, start: Start) -> DecodeState:
        return _Banning(start(batch), self.vocabulary, batch)

    def settled(self, text: str) -> str:
        return self.vocabulary.phrases.settled(text)

    def finish(self, sample: Sample, prompt: Prompt) -> Sample:
        """A length limit or a stop string may cut a longer word down to a banned one, which then goes too."""
        text, ids = self.vocabulary.phrases.before_first(sample.text), sample.token_ids
        if text == sample.text:
            return sample
        while not text.startswith(self.tokens.decode(ids, prompt.ids)):
            ids = ids[:-1]
        return replace(sample, text=text, token_ids=ids)


class BanProcessor(LogitsProcessor):
    """It keeps no state, and cannot know when a text will end, so it never lets a token complete a banned word."""

    def __init__(self, words: Sequence[str], tokenizer: Any) -> None:
        self.tokens = Tokens(tokenizer)
        self.vocabulary = Vocabulary(Phrases(words), self.tokens)

    def _state(self, ids: Ids) -> State:
        """What is begun before the last few tokens, which may hold part of a character, is followed through them."""
        cut = next((n for n in range(len(ids), -1, -1) if not self.tokens.decode(ids[:n][-8:]).endswith("\ufffd")), 0)
        state = State(Place(_open_after(self.vocabulary.phrases, self.tokens, ids[:cut])))
        for token in ids[cut:]:
            state = self.vocabulary.after(state, token) or State()
        return state

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return _masked(scores.clone(), self.vocabulary, list(map(self._state, input_ids.tolist())), torch.inf)
