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

#: The forms of a made-up request, around a text's opening or around its keywords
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
#: A text's keywords are so many of its longest words.
_KEYWORDS = 4
#: A shorter word says little of a subject.
_LETTERS_OF_A_LONG_WORD = 5
_SHORTEST_OPENING = 6  # In tokens
_MOST_CONTEXT_TOKENS = 512
#: One piece in so many is learned whole, so that the voice also learns how a text begins.
_WHOLE_ONE_IN = 8


@dataclass(frozen=True)
class Requests:
    """The maker of requests and replies from pieces of text, in the LM's chat template or for a base LM in none.

    Attributes:
        variables: For the chat template.
        room: The most tokens of a context.
    """

    tokens: Tokens
    is_chat: bool
    variables: dict[str, Any] | None = None
    room: int = _MOST_CONTEXT_TOKENS

    def prompt(self, request: str | Chat) -> Prompt:
        """A request as the LM's prompt. A base LM reads a conversation as plain lines."""
        if self.is_chat:
            chat = conversation(request, None, self.variables)
            return in_chat(self.tokens, chat, thinks=False)
        text = request if isinstance(request, str) else Lines(self.tokens).text(request.turns)
        return Prompt(text, self.tokens.encode([text])[0])

    def context(self, request: str | Chat) -> Ids:
        """The ids that the LM is given for a request. One that is too long keeps its end."""
        ids = self.prompt(request).context(self.tokens)
        return self.tokens.last(ids, min(self.room, _MOST_CONTEXT_TOKENS))

    def reply_to(self, request: str | Chat, ids: Ids) -> Reply:
        """A piece as the reply to a request."""
        if self.is_chat:
            # A piece from the middle of a text begins with a space, which a chat's reply does not.
            text = self.tokens.decode(ids).lstrip()
            stripped_ids = self.tokens.continuations([text])[0]
            if stripped_ids:
                ids = stripped_ids
        return Reply(self.context(request), ids)

    def on_keywords(self, ids: Ids, key: int = 0) -> str:
        """A request that gives a text's subject and none of its manner, in the form that `key` picks.

        A base LM gets the text's first few words.
        """
        if not self.is_chat:
            return self.tokens.decode(ids[:_SHORTEST_OPENING]).lstrip()
        words = WORD.findall(self.tokens.decode(ids))
        distinct_words = dict.fromkeys(words)  # Unlike a set's, their order is the same in every process.
        keywords = sorted(distinct_words, key=len)[-_KEYWORDS:]
        form = _AROUND_KEYWORDS[key % len(_AROUND_KEYWORDS)]
        return form.format(", ".join(keywords))

    def whole(self, ids: Ids, key: int = 0) -> Reply:
        """All of a text as a reply: to a request for its keywords, or for a base LM to an empty context."""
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
            last_tokens = self.tokens.decode(ids[end - 2 : end])  # A closing quote may follow the full stop.
            if not spacing.ends_a_sentence(last_tokens):
                continue
            if not self.is_chat:
                return end
            shared_words = self._long_words(ids[:end]) & self._long_words(ids[end:])
            if shared_words:
                return end
        return None

    def made_up(self, ids: Ids, key: int) -> Reply:
        """A piece as the reply to a request that is made from it, in a way that the random `key` picks.

        Most often the piece's opening goes into the request, and the rest is the reply.
        """
        form_key, remainder = divmod(key, _WHOLE_ONE_IN)
        end = self._end_of_opening(ids)
        if end is None or remainder == 0:
            return self.whole(ids, form_key)
        opening = self.tokens.decode(ids[:end]).strip()
        if not self.is_chat:
            return Reply(self.context(opening), ids[end:])
        form = _AROUND_AN_OPENING[form_key % len(_AROUND_AN_OPENING)]
        return self.reply_to(form.format(opening), ids[end:])
