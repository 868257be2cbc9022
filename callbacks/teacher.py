"""The generation callback of distillation: it adds texts to each batch, and what the teacher makes of them."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from steerlet.errors import DataError, require_at_least
from steerlet.generation.chain import chained
from steerlet.generation.contract import Weighted
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt, SamplingParams, conversation, in_chat
from steerlet.generation.replay import replayed
from steerlet.keys import integer
from steerlet.lm.replies import Reply
from steerlet.tokenization.tokens import Ids


def _told(teacher: Generator, prompt: Prompt) -> Prompt:
    """As the teacher is given it."""
    tokens = teacher.lm.tokens
    if prompt.as_asked is None:
        return replace(prompt, text=tokens.decode(prompt.ids))
    told = in_chat(tokens, conversation(prompt.as_asked.chat, teacher.options.system), thinks=False)
    return replace(told, params=prompt.params)


def _written(writer: Generator, prompts: list[Prompt], most: int) -> list[Ids]:
    """Each with the token that ends it, where the LM ended it."""
    lm = writer.lm.for_chat if prompts[0].is_chat else writer.lm
    end = [token for token in lm.stops if token not in writer.lm.stops] or lm.tokens.ending
    samples = writer.generate_encoded(prompts)
    return [(x.token_ids + end[: x.ended and writer.decodes_once])[:most] or end[:1] for x in samples]


def _distributions(teacher: Generator, prompts: list[Prompt], texts: list[Ids]) -> Tensor:
    """[tokens, vocabulary], text after text."""
    lm = teacher.lm.for_chat if prompts[0].is_chat else teacher.lm
    found: list[list[Tensor]] = [[] for _ in texts]
    with torch.inference_mode(False), lm.running():
        for rows, log_probs in replayed(lm, chained(teacher.guides), prompts, [[ids] for ids in texts]):
            for row, own in zip(rows, log_probs, strict=True):
                found[row].append(own)
    return torch.stack([own for text in found for own in text])


class Teacher(Callback):
    """A text is keyed by the seed, its prompt and the epoch, so there is no state to save. The caches only spare work.

    Where the teacher has a next-token distribution, the student writes the training texts, and so learns to recover
    from its own mistakes (Agarwal et al., 2024). Otherwise the teacher writes them, as it always does held-out ones.
    """

    def __init__(self, tokens: int = 32, seed: int = 0) -> None:
        """The texts that the student learns on.

        Args:
            tokens: The longest text.
            seed: Keys the draws.
        """
        require_at_least(1, "rollouts", tokens=tokens)
        self.tokens, self.seed = tokens, seed
        self.training: dict[Any, Ids] = {}
        self.held_out: dict[Any, Ids] = {}

    def _keyed(self, module: Any, batch: dict[str, Any]) -> tuple[list[Prompt], list[Prompt]]:
        """The student's prompts, and the teacher's."""
        rows = zip(batch["prompts"], batch["ids"], batch["refreshes"], strict=True)
        prompts = [replace(x, params=SamplingParams(self.seed, integer(*key), self.tokens)) for x, *key in rows]
        told = [_told(module.teacher, prompt) for prompt in prompts]
        if (room := module.teacher.room_after(told)) < self.tokens:
            raise DataError(f"a prompt leaves the LM room for {room} tokens. Shorten it, or lower --rollouts.tokens.")
        return prompts, told

    def _add(self, module: Any, batch: dict[str, Any], cache: dict[Any, Ids] | None) -> None:
        """With no cache, the student writes."""
        (prompts, told), teacher = self._keyed(module, batch), module.teacher
        if cache is None:
            texts = _written(self._student(module, 1), prompts, self.tokens)
        else:
            if any(prompt.params not in cache for prompt in told):
                cache.update(zip((x.params for x in told), _written(teacher, told, self.tokens), strict=True))
            texts = [cache[prompt.params] for prompt in told]
        batch["replies"] = [Reply(x.context(module.tokens), ids) for x, ids in zip(prompts, texts, strict=True)]
        batch["most_tokens"] = self.tokens * len(texts)
        if module.has_distribution:
            batch["teacher"] = _distributions(teacher, told, texts)

    def _student(self, module: Any, weight: float) -> Generator:
        options = replace(module.teacher.options, candidates=None, resample="whole", system=None)
        return Generator(module.lm, [Weighted(module.guide())] if weight else [], options, False)

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._add(pl_module, batch, None if pl_module.has_distribution else self.training)
        while len(self.training) > getattr(pl_module.data, "reuse_span", 0):
            del self.training[next(iter(self.training))]

    def on_validation_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._add(pl_module, batch, self.held_out)
        if pl_module.ban:
            prompts = self._keyed(pl_module, batch)[0]
            writers = (self._student(pl_module, weight) for weight in (1, 0))
            batch["samples"] = [[sample.text for sample in one.generate_encoded(prompts)] for one in writers]

    on_test_batch_start = on_validation_batch_start
