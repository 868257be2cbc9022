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
from steerlet.tokenization.tokens import Ids, Tokens

_STATES_KEPT = 4096
_UNDECODABLE = "\ufffd"


class State(NamedTuple):
    """Where a row's text stands: its `place` among the phrases, and as `pending` the first bytes of a character."""

    place: Place = Place()
    pending: bytes = b""


class Mask(NamedTuple):
    """The ids of the tokens that are `banned`, and of those that would leave a whole phrase at the text's end."""

    banned: Tensor
    completing: Tensor


class _TokenSets(NamedTuple):
    """A mask's tokens, as sets."""

    banned: set[int]
    completing: set[int]


def _added_texts(tokens: Tokens, ids: Ids) -> list[str]:
    """The text that each token adds. It is decoded after a letter, since a first token may lose its leading space."""
    letter = tokens.encode(["a"])[0]
    rows = [[*letter, token] for token in ids]
    lead, *texts = tokens.tokenizer.batch_decode([letter, *rows], clean_up_tokenization_spaces=False)
    return [text.removeprefix(lead) for text in texts]


def _spellings(tokens: Tokens) -> dict[int, tuple[bytes, ...]]:
    """The bytes that each token may add to a text. A special one may be left out, or stand for a break."""
    tokenizer = tokens.tokenizer
    ids = tokens.ids  # Read once: a fast tokenizer may list them in another order each time.
    names = tokenizer.convert_ids_to_tokens(ids)
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}  # As byte-level BPE names them
    spellings: dict[int, tuple[bytes, ...]] = {}
    for token, name, text in zip(ids, names, _added_texts(tokens, ids), strict=True):
        if token in tokens.bytes:
            spelling = bytes([tokens.bytes[token]])
        elif _UNDECODABLE in text and byte_of.keys() >= set(name):  # It holds a part of a character.
            spelling = bytes(byte_of[character] for character in name)
        elif tokens.sets_characters_apart:
            spelling = spacing.without_stray_spaces(text).encode()
        else:
            spelling = text.encode()
        spellings[token] = (spelling,)
    for token, added in tokenizer.added_tokens_decoder.items():
        if token in tokens.bytes:
            continue
        if added.special:
            spellings[token] = (b"", b" ")
        else:
            spellings[token] = (*spellings[token], b" ")
    return spellings


def _first_character(spellings: tuple[bytes, ...]) -> str:
    """The character that a token begins with, or "" where that is not sure."""
    if len(spellings) > 1:
        return ""
    first = spellings[0].decode(errors="replace")[:1]
    return "" if first == _UNDECODABLE else first


def _either(places: list[Place]) -> Place:
    """The place that allows for every phrase that any of these does."""
    begun = frozenset().union(*(place.begun for place in places))
    return Place(begun, all(place.in_word for place in places))


def _as_ids(tokens: set[int]) -> Tensor:
    return torch.tensor(sorted(tokens), dtype=torch.long)


class BanVocabulary:
    """A tokenizer's tokens, as they bear on some banned phrases. `mask(state)` says which may come next."""

    def __init__(self, phrases: Phrases, tokens: Tokens) -> None:
        self.phrases = phrases
        self.spellings = _spellings(tokens)
        self.by_first_character: dict[str, list[int]] = defaultdict(list)
        for token, spellings in self.spellings.items():
            self.by_first_character[_first_character(spellings)].append(token)
        self.mask = lru_cache(_STATES_KEPT)(self._uncached_mask)
        self._with_nothing_begun = lru_cache(None)(self._uncached_with_nothing_begun)

    def after(self, state: State, token: int) -> State | None:
        """The state after a token, or None where the token is banned. So is a special token within a character."""
        spellings = self.spellings.get(token, (b"",))
        places = []
        pending = b""
        for spelling in spellings:
            encoded = state.pending + spelling
            text, consumed = codecs.utf_8_decode(encoded, "replace", False)
            pending = encoded[consumed:]
            place = self.phrases.after(state.place, text)
            if place is None:
                return None
            # A text that ended here would show U+FFFD, which ends a word.
            if pending and (len(spellings) > 1 or self.phrases.ends_whole(place)):
                return None
            places.append(place)
        if len(places) == 1:
            return State(places[0], pending)
        return State(_either(places))

    def _tried(self, state: State, tokens: Iterable[int]) -> _TokenSets:
        """Which of these tokens are banned or completing, by following each from the state."""
        banned = set()
        completing = set()
        for token in tokens:
            following = self.after(state, token)
            if following is None:
                banned.add(token)
            elif self.phrases.ends_whole(following.place):
                completing.add(token)
        return _TokenSets(banned, completing)

    def _uncached_with_nothing_begun(self, in_word: bool) -> _TokenSets:
        """The whole vocabulary, after a text that ends with no phrase's start."""
        return self._tried(State(Place(in_word=in_word)), self.spellings)

    def _suspects(self, place: Place) -> set[int]:
        """The tokens that may go on with a phrase that is begun, or close one that is whole."""
        if self.phrases.ends_whole(place):
            return set(self.spellings)
        suspects = set()
        for character, tokens in self.by_first_character.items():
            if not character or any(self.phrases.grown(start, character) for start in place.begun):
                suspects.update(tokens)
        return suspects

    def _uncached_mask(self, state: State) -> Mask:
        """The state's mask. Only the suspects are followed: any other token does as after a text with nothing begun."""
        suspects = self._suspects(state.place)
        usual = self._with_nothing_begun(state.place.in_word and not state.pending)
        of_suspects = self._tried(state, suspects)
        banned = (usual.banned - suspects) | of_suspects.banned
        completing = (usual.completing - suspects) | of_suspects.completing
        return Mask(_as_ids(banned), _as_ids(completing))
