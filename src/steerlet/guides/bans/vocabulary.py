"""Which tokens would bring a banned phrase about. They are judged by their bytes, so every tokenisation is covered."""

import codecs
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.convert_slow_tokenizer import bytes_to_unicode

from steerlet import spacing
from steerlet.guides.bans.phrases import Phrases, Place
from steerlet.tokenization.tokens import Tokens

_STATES_KEPT = 4096


class State(NamedTuple):
    """`pending` are the first bytes of a character."""

    place: Place = Place()
    pending: bytes = b""


def _spellings(tokens: Tokens) -> dict[int, tuple[bytes, ...]]:
    """What each token may add to a text. A special one may be left out, or stand for a break."""
    tokenizer, anchor, ids = tokens.tokenizer, tokens.encode(["a"])[0], tokens.ids
    lead, *texts = tokenizer.batch_decode(
        [anchor, *([*anchor, one] for one in ids)], clean_up_tokenization_spaces=False
    )
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    found: dict[int, tuple[bytes, ...]] = {}
    for token, name, text in zip(ids, tokenizer.convert_ids_to_tokens(ids), texts, strict=True):
        if token in tokens.bytes:
            found[token] = (bytes([tokens.bytes[token]]),)
        elif "\ufffd" in text and byte_of.keys() >= set(name):
            found[token] = (bytes(byte_of[character] for character in name),)
        else:
            own = text.removeprefix(lead)
            found[token] = ((spacing.without_stray_spaces(own) if tokens.sets_characters_apart else own).encode(),)
    for token, added in tokenizer.added_tokens_decoder.items():
        if token not in tokens.bytes:
            found[token] = (b"", b" ") if added.special else (*found[token], b" ")
    return found


class Vocabulary:
    def __init__(self, phrases: Phrases, tokens: Tokens) -> None:
        self.phrases, self.spellings = phrases, _spellings(tokens)
        self.by_first: dict[str, list[int]] = defaultdict(list)
        for token, (first, *others) in self.spellings.items():
            self.by_first["" if others else first.decode(errors="replace")[:1].replace("\ufffd", "")].append(token)
        self.verdicts = lru_cache(_STATES_KEPT)(self._verdicts)
        self._fresh = lru_cache(None)(lambda in_word: self._judged(State(Place(in_word=in_word)), self.spellings))

    def after(self, state: State, token: int) -> State | None:
        """None where the token is banned. So is a special token within a character."""
        spellings, places, pending = self.spellings.get(token, (b"",)), [], b""
        for spelling in spellings:
            text, used = codecs.utf_8_decode(given := state.pending + spelling, "replace", False)
            place, pending = self.phrases.after(state.place, text), given[used:]
            # A text that ended here would show U+FFFD, which ends a word.
            if place is None or (pending and (len(spellings) > 1 or self.phrases.ends_whole(place))):
                return None
            places.append(place)
        if len(places) == 1:
            return State(places[0], pending)
        return State(Place(frozenset().union(*(x.begun for x in places)), all(x.in_word for x in places)))

    def _judged(self, state: State, tokens: Iterable[int]) -> tuple[set[int], set[int]]:
        states = {token: self.after(state, token) for token in tokens}
        banned = {token for token, one in states.items() if one is None}
        return banned, {token for token, one in states.items() if one and self.phrases.ends_whole(one.place)}

    def _verdicts(self, state: State) -> tuple[Tensor, Tensor]:
        """The tokens that are banned, and those that would leave a whole phrase at the text's end.

        Only tokens that go on with something begun differ from those after a text that has begun nothing.
        """
        phrases, (begun, in_word) = self.phrases, state.place
        suspects = {
            token
            for first, tokens in self.by_first.items()
            if not first or phrases.ends_whole(state.place) or any(phrases.grown(start, first) for start in begun)
            for token in tokens
        }
        pairs = zip(self._fresh(in_word and not state.pending), self._judged(state, suspects), strict=True)
        banned, ending = (torch.tensor(sorted((usual - suspects) | own), dtype=torch.long) for usual, own in pairs)
        return banned, ending
