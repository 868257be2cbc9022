"""The generation callback of a vector from an instruction: the LM answers each prompt with it and without."""

from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback, Trainer

from steerlet.data.messages import Chat
from steerlet.errors import DataError
from steerlet.generation.contract import Batch
from steerlet.generation.generator import with_sampling
from steerlet.generation.loop import decode
from steerlet.generation.options import Options
from steerlet.generation.pool import Text
from steerlet.generation.prompts import in_chat
from steerlet.generation.trials import instructed
from steerlet.lm.replies import Reply

_FIRST_REPLIES, _PROMPTS_AT_ONCE = 512, 64


class PairWriter(Callback):
    """A pair is keyed by the seed and its prompt, so there is no state to save.

    It keeps those that the vector starts from, and a resumed run writes them again in the same batches.
    """

    def __init__(self, seed: int = 0) -> None:
        """The LM's own replies, with the instruction and without it.

        Args:
            seed: Keys the draws.
        """
        self.seed, self.kept = seed, dict[int, list[Reply]]()

    def _written(self, module: Any, chats: dict[int, Chat]) -> Iterator[tuple[int, list[Reply]]]:
        """Both of a pair are then read after the prompt alone."""
        lm, length, every = module.running_lm.for_chat, module.data.max_tokens, list(chats.items())
        sampling, sides = with_sampling(lm, [], Options()).sampling(), (module.spec.instruction, module.spec.opposite)
        for start in range(0, len(every), _PROMPTS_AT_ONCE):
            some = every[start : start + _PROMPTS_AT_ONCE]
            given = [in_chat(lm.tokens, instructed(chat, one), thinks=False).ids for _, chat in some for one in sides]
            if lm.limit and (longest := max(map(len, given))) + length > lm.limit:
                raise DataError(
                    f"a prompt has {longest:,} tokens with the instruction and {length:,} are to follow, but the "
                    f"context of {lm.name} holds {lm.limit:,}. Shorten it, or lower --data.max_tokens."
                )
            # The two of a pair share their random numbers, so they differ where the instruction makes them.
            keys = [[(self.seed, "pair", identity)] for identity, _ in some for _ in sides]
            written = iter(decode(Batch(lm, given, keys, length), sampling, for_users=True)[:, 0].tolist())
            for identity, chat in some:
                context = in_chat(lm.tokens, chat, thinks=False).ids
                yield identity, [Reply(context, Text.of(next(written), lm).ids) for _ in sides]

    def _add_replies(self, module: Any, batch: dict[str, Any]) -> None:
        new = {identity: chat for identity, chat in batch["chats"] if identity not in self.kept}
        pairs = {**self.kept, **dict(self._written(module, new))}
        batch["replies"] = [reply for identity, _ in batch["chats"] for reply in pairs[identity]]

    def first_batch(self, module: Any) -> dict[str, Any]:
        """What the vector starts from, with its replies."""
        if "chats" in (batch := module.data.first_batch(_FIRST_REPLIES)):
            self.kept = self.kept or dict(self._written(module, dict(batch["chats"])))
            self._add_replies(module, batch)
        return batch

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if "chats" in batch:
            if not self.kept:
                self.first_batch(pl_module)
            self._add_replies(pl_module, batch)

    on_validation_batch_start = on_test_batch_start = on_train_batch_start
