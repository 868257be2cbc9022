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
    """Both of a pair share their random numbers, so they differ where the instruction makes them.

    Each is then read after the prompt alone.
    """
    contexts = []
    each_keys = []
    for chat, own_keys in zip(chats, keys, strict=True):
        for instruction in instructions:
            contexts.append(in_chat(lm.tokens, instructed(chat, instruction), thinks=False).ids)
            each_keys.append(own_keys)
    written = iter(write(contexts, each_keys))

    pairs = []
    for chat in chats:
        context = in_chat(lm.tokens, chat, thinks=False).ids
        pairs.append([Reply(context, Text.of(next(written)[0].ids, lm).ids) for _ in instructions])
    return pairs
