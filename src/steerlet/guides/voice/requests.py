"""A request for each piece of someone's writing, to which that piece is the reply.

Under one request for all pieces, an adapter would learn to ignore requests. So each is on its piece's own subject.
"""

from dataclasses import dataclass
from typing import Any

from steerlet import spacing
from steerlet.data.messages import Chat
from steerlet.generation.prompts import Prompt, conversation, in_chat
from steerlet.guides.voice.habits import WORD
from steerlet.lm.replies import Reply
from steerlet.tokenization.chat import Lines
from steerlet.tokenization.tokens import Ids, Tokens

_AROUND_AN_OPENING = ("Write a story: {}", "Write a piece on this: {}", "Write about this: {}", "Write a post: {}")
_AROUND_KEYWORDS = (
    "Write a short piece about: {}.",
    "Write a story that involves: {}.",
    "Write a post about: {}.",
    "Tell me about: {}.",
)
#: What a writer is asked, so that it makes up a request
ASKING_FOR_A_REQUEST = (
    "Here is a passage.\n\n{}\n\nWhat might someone have asked a writer for, to get this passage? Give that request "
    'alone, in one sentence that begins with "Write". Say what the passage is about, and use no names.'
)
_KEYWORDS = 4
_LETTERS_OF_A_LONG_WORD = 5
_SHORTEST_OPENING = 6  # Tokens
_MOST_CONTEXT_TOKENS = 512
#: One piece in so many is learned whole, so that the voice also learns how a text begins.
_PIECES_FOR_A_WHOLE_ONE = 8


@dataclass(frozen=True)
class Requests:
    """It makes contexts in the LM's chat template, or for a base LM in none. `room` is the most tokens of one."""

    tokens: Tokens
    is_chat: bool
    variables: dict[str, Any] | None = None
    room: int = _MOST_CONTEXT_TOKENS

    def prompt(self, request: str | Chat) -> Prompt:
        if self.is_chat:
            return in_chat(self.tokens, conversation(request, None, self.variables), thinks=False)
        text = request if isinstance(request, str) else Lines(self.tokens).text(request.turns)
        return Prompt(text, self.tokens.encode([text])[0])

    def context(self, request: str | Chat) -> Ids:
        """One that is too long keeps its end."""
        return self.tokens.last(self.prompt(request).context(self.tokens), min(self.room, _MOST_CONTEXT_TOKENS))

    def reply_to(self, request: str | Chat, ids: Ids) -> Reply:
        """A piece from the middle of a text begins with a space, which a chat's reply does not."""
        if self.is_chat:
            ids = self.tokens.continuations([self.tokens.decode(ids).lstrip()])[0] or ids
        return Reply(self.context(request), ids)

    def on_keywords(self, ids: Ids, key: int = 0) -> str:
        """A request that gives a text's subject and none of its manner. A base LM gets its first few words."""
        if not self.is_chat:
            return self.tokens.decode(ids[:_SHORTEST_OPENING]).lstrip()
        words = dict.fromkeys(WORD.findall(self.tokens.decode(ids)))
        longest = sorted(words, key=len)[-_KEYWORDS:]
        return _AROUND_KEYWORDS[key % len(_AROUND_KEYWORDS)].format(", ".join(longest))

    def whole(self, ids: Ids, key: int = 0) -> Reply:
        """All of a text, as a reply."""
        if not self.is_chat:
            return Reply(self.tokens.context([]), ids)
        return self.reply_to(self.on_keywords(ids, key), ids)

    def _long_words(self, ids: Ids) -> set[str]:
        words = WORD.findall(self.tokens.decode(ids).casefold())
        return {word for word in words if len(word) >= _LETTERS_OF_A_LONG_WORD}

    def _end_of_opening(self, ids: Ids) -> int | None:
        """The first end of a sentence, in the first half, up to which the text says what the rest is about.

        A request that shares no word with its reply would teach the adapter to stray from the subject.
        """
        for end in range(_SHORTEST_OPENING, len(ids) // 2):
            if not spacing.ends_a_sentence(self.tokens.decode(ids[end - 2 : end])):
                continue
            if not self.is_chat or self._long_words(ids[:end]) & self._long_words(ids[end:]):
                return end
        return None

    def made_up(self, ids: Ids, key: int) -> Reply:
        """Most often the text's opening goes into the request, and the rest is the reply."""
        form, turn = divmod(key, _PIECES_FOR_A_WHOLE_ONE)
        end = self._end_of_opening(ids)
        if end is None or turn == 0:
            return self.whole(ids, form)
        opening = self.tokens.decode(ids[:end]).strip()
        if not self.is_chat:
            return Reply(self.context(opening), ids[end:])
        request = _AROUND_AN_OPENING[form % len(_AROUND_AN_OPENING)].format(opening)
        return self.reply_to(request, ids[end:])
