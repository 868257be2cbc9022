"""The generation callback of a voice: beside each piece of the writing, the LM writes a reply of its own."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from steerlet.console import Once
from steerlet.data.messages import Chat
from steerlet.data.prompts import read_prompts
from steerlet.errors import UserError, require_at_least
from steerlet.generation.chain import chained
from steerlet.generation.contract import Batch, Weighted
from steerlet.generation.generator import with_sampling
from steerlet.generation.loop import decode
from steerlet.generation.options import Options
from steerlet.generation.parts import by_rows
from steerlet.generation.pool import Text
from steerlet.generation.prompts import conversation, neutral_context
from steerlet.guides.voice.habits import WORD
from steerlet.keys import integer
from steerlet.lm.replies import Reply
from steerlet.tokenization.chat import template_of
from steerlet.tokenization.tokens import Ids

# A request gives a text's subject by a few of its words. Given its sentences, the LM would take on their manner.
_FORMS = ("Write a short piece about", "Write a story that involves", "Write a post about", "Tell me about")
_KEYWORDS, _OPENING_TOKENS, _MOST_CONTEXT_TOKENS = 4, 6, 512


class ReplyWriter(Callback):
    """A reply is keyed by the seed, its piece and the epoch, so there is no state to save.

    It adds to a batch its `real` pieces and the LM's `negatives`, each after its context.
    """

    def __init__(self, prompts: str | None = None, tokens: int = 96, plain_steps: int = 12, seed: int = 0) -> None:
        """The LM's replies, which the voice learns to tell from the writing.

        Args:
            prompts: A file of requests like those that the voice will serve. By default a text's own prompt, or else
                a request on its subject.
            tokens: The longest reply.
            plain_steps: After so many steps it is the steered LM that replies, to show the habits that replace the
                first ones.
            seed: Keys the draws.
        """
        require_at_least(1, "negatives", tokens=tokens, plain_steps=plain_steps)
        self.prompts = read_prompts(Path(prompts).expanduser(), takes_conversations=True) if prompts else None
        self.tokens, self.plain_steps, self.seed = tokens, plain_steps, seed
        self.tell = Once()
        self.held_out: dict[tuple[int, ...], list[Reply]] = {}

    def _context(self, module: Any, request: str | Chat, length: int) -> Ids:
        """One that is too long keeps its end."""
        tokens, is_chat = module.tokens, module.spec.chat
        if (room := min((tokens.limit or 2**30) - length - 1, _MOST_CONTEXT_TOKENS)) < 1:
            raise UserError(f"the LM's context holds {tokens.limit:,} tokens. Lower --negatives.tokens.")
        if isinstance(request, str) and not is_chat:
            context = tokens.context(tokens.encode([request])[0])
        else:
            chat = conversation(request, None, module.data.chat_template_kwargs)
            context = template_of(tokens, is_chat, chat.variables).before_answer(chat.turns)
        if len(context) > room:
            self.tell(f"Some prompts have over {room} tokens. The LM is given the end of each.")
        return tokens.last(context, room)

    def _request(self, module: Any, key: int, text: Ids, own: Chat | None) -> str | Chat:
        if self.prompts or own:
            return self.prompts[key % len(self.prompts)] if self.prompts else own  # type: ignore[return-value]
        if not module.spec.chat:
            return module.tokens.decode(text[:_OPENING_TOKENS]).lstrip()
        longest = sorted(dict.fromkeys(WORD.findall(module.tokens.decode(text))), key=len)[-_KEYWORDS:]
        return f"{_FORMS[key % len(_FORMS)]}: {', '.join(longest)}."

    def _negatives(self, module: Any, batch: dict[str, Any], guides: list[Any]) -> list[Reply]:
        lm, rows = module.writing_lm, zip(batch["ids"], batch["refreshes"], strict=True)
        keys = [integer(self.seed, "reply", *row) for row in rows]
        requests = (self._request(module, *x) for x in zip(keys, batch["texts"], batch["requests"], strict=True))
        contexts, options = [self._context(module, x, self.tokens) for x in requests], with_sampling(lm, [], Options())
        for guide in guides:
            guide.attach(lm, options)
        start = chained(list(map(Weighted, guides)))
        given = Batch(lm, contexts, [[(key,)] for key in keys], self.tokens)
        written = by_rows(given, lambda part: decode(part, options.sampling(), start, for_users=True).tolist())
        texts = [Text.of(ids, lm) for (ids,) in written]
        return [Reply(x, text.ids + module.end * text.ended) for x, text in zip(contexts, texts, strict=True)]

    def _real(self, module: Any, batch: dict[str, Any]) -> list[Reply]:
        tokens, longest = module.tokens, module.data.max_tokens + 1
        neutral = neutral_context(tokens, module.spec.chat, module.data.chat_template_kwargs)
        rows = zip(batch["texts"], batch["ends"], batch["requests"], strict=True)
        return [
            Reply(self._context(module, x, longest) if x else neutral, ids + module.end * ends) for ids, ends, x in rows
        ]

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        batch["is_steered"] = trainer.global_step >= self.plain_steps
        guides = [pl_module.first_round()] if batch["is_steered"] else []
        batch.update(real=self._real(pl_module, batch), negatives=self._negatives(pl_module, batch, guides))

    def on_validation_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        if (key := tuple(batch["ids"])) not in self.held_out:
            self.held_out[key] = self._negatives(pl_module, batch, [])
        batch.update(real=self._real(pl_module, batch), negatives=self.held_out[key])

    on_test_batch_start = on_validation_batch_start
