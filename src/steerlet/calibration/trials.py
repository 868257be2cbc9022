"""The prompts on which a guide is tried: a user's own, or everyday ones."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

from steerlet.data.everyday import everyday_prompts
from steerlet.data.messages import Chat
from steerlet.data.settings import Split
from steerlet.errors import UserError
from steerlet.generation.prompts import Prompt, conversation, in_chat, in_plain
from steerlet.keys import permutation
from steerlet.lm.frozen import FrozenLM

TRIAL_PROMPTS = 32


def instructed(chat: Chat, instruction: str | None) -> Chat:
    """It ends the user's turn, right before the reply. After a tool's turn it is a system prompt."""
    *before, last = chat.turns
    if instruction and last["role"] == "user":
        return Chat([*before, {**last, "content": f"{last['content']}\n\n{instruction}"}], chat.variables)
    return conversation(chat, instruction)


@dataclass(frozen=True)
class TrialPrompts:
    """Validation takes a user's own from one end of a shuffle, and training from the other. The test takes none."""

    own: list[Any] | None
    is_chat: bool
    variables: dict[str, Any] | None

    def of(self, split: Split, lm: FrozenLM, instruction: str | None = None) -> list[Prompt]:
        texts: list[Any] = everyday_prompts(self.is_chat, split)
        if self.own and split != "test":
            order = permutation(("prompts",), len(self.own))[:: 1 if split == "validation" else -1]
            texts = [self.own[row] for row in islice(cycle(order), 2 * TRIAL_PROMPTS)]  # A few are drawn on again.
        if self.is_chat:
            chats = (instructed(conversation(text, None, self.variables), instruction) for text in texts)
            found = [in_chat(lm.tokens, chat, thinks=False) for chat in chats]
        elif all(isinstance(text, str) for text in texts):
            found = [in_plain(lm.tokens, text) for text in texts]
        else:
            raise UserError("the prompts hold conversations, and this LM is not read as a chat model.")
        for prompt in found:
            lm.check_room(len(prompt.context(lm.tokens)), 2, "a prompt", "Give shorter prompts.")
        return found
