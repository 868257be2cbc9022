"""The pairs of a vector from an instruction: the LM answers each prompt with it and without it."""

from collections.abc import Callable, Sequence

from steerlet.calibration.trials import instructed
from steerlet.data.messages import Chat
from steerlet.generation.pool import Text
from steerlet.generation.prompts import in_chat
from steerlet.keys import Key
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.replies import Reply
from steerlet.tokenization.tokens import Ids

#: From contexts and their keys to the LM's replies
Write = Callable[[list[Ids], list[list[Key]]], list[list[Reply]]]


def written_pairs(
    lm: FrozenLM, chats: Sequence[Chat], keys: Sequence[list[Key]], instructions: Sequence[str | None], write: Write
) -> list[list[Reply]]:
    """For each chat, the LM's reply under each of the two instructions, as a reply to the chat alone.

    Both of a pair share their random numbers, so they differ where the instruction makes them.
    """
    instructed_contexts = []
    context_keys = []
    for chat, chat_keys in zip(chats, keys, strict=True):
        for instruction in instructions:
            instructed_contexts.append(in_chat(lm.tokens, instructed(chat, instruction), thinks=False).ids)
            context_keys.append(chat_keys)
    written = iter(write(instructed_contexts, context_keys))

    pairs = []
    for chat in chats:
        context = in_chat(lm.tokens, chat, thinks=False).ids
        pair = []
        for _ in instructions:
            reply = next(written)[0]
            pair.append(Reply(context, Text.of(reply.ids, lm).ids))
        pairs.append(pair)
    return pairs
