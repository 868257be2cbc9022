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
from steerlet.generation.pool import Text, log_weights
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
    end = writer.lm.reply_ending(prompts[0].is_chat)
    samples = writer.generate_encoded(prompts)
    return [(x.token_ids + end[: x.ended and writer.decodes_once])[:most] or end for x in samples]


def _distributions(teacher: Generator, prompts: list[Prompt], texts: list[list[Ids]]) -> Tensor:
    """[tokens, vocabulary], text after text."""
    lm = teacher.lm.for_chat if prompts[0].is_chat else teacher.lm
    found: list[list[Tensor]] = [[] for group in texts for _ in group]
    with torch.inference_mode(False), lm.running():
        for rows, log_probs in replayed(lm, chained(teacher.guides), prompts, texts):
            for row, own in zip(rows, log_probs, strict=True):
                found[row].append(own)
    return torch.stack([own for text in found for own in text])


def _scores(teacher: Generator, prompts: list[Prompt], texts: list[list[Ids]]) -> Tensor:
    """[prompts, texts]: the log-weights that the teacher would resample them by."""
    lm = teacher.lm.for_chat if prompts[0].is_chat else teacher.lm
    pools, asked = [[Text.of(ids, lm) for ids in group] for group in texts], [x.for_scorers for x in prompts]
    shown = [[text.shown for text in pool] for pool in pools]
    scored = [(one, one.scores(lm.tokens, asked, shown).flatten()) for one in teacher.resampler.scorers]
    weights = log_weights([text for pool in pools for text in pool], scored)
    for _, scores in scored:
        weights[scores.isposinf()] = -torch.inf  # A text with no score comes last, as it does in resampling.
    return weights.view(len(prompts), -1)


class Teacher(Callback):
    """A text is keyed by the seed, its prompt and the epoch, so there is no state to save. The caches only spare work.

    Where the teacher has a next-token distribution, the student writes the training texts, and so learns to recover
    from its own mistakes (Agarwal et al., 2024). It also does where the teacher resamples such texts by a score: every
    candidate then teaches, and not one in 32. Otherwise the teacher writes them.
    """

    def __init__(self, tokens: int = 32, count: int = 4, seed: int = 0) -> None:
        """The texts that the student learns on.

        Args:
            tokens: The longest text.
            count: Texts for each prompt, where the teacher resamples by a score. Otherwise there is one.
            seed: Keys the draws.
        """
        require_at_least(1, "rollouts", tokens=tokens)
        require_at_least(2, "rollouts", count=count)
        self.tokens, self.count, self.seed = tokens, count, seed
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

    def _taught(self, module: Any, told: list[Prompt], cache: dict[Any, Ids]) -> list[list[Ids]]:
        if any(prompt.params not in cache for prompt in told):
            cache.update(zip((x.params for x in told), _written(module.teacher, told, self.tokens), strict=True))
        return [[cache[prompt.params]] for prompt in told]

    def _add(self, module: Any, batch: dict[str, Any], cache: dict[Any, Ids] | None) -> None:
        """With no cache, the student writes."""
        prompts, told = self._keyed(module, batch)
        count = self.count if module.resamples else 1
        texts = self._students(module, prompts, 1, count) if cache is None else self._taught(module, told, cache)
        pairs = zip(prompts, texts, strict=True)
        batch["replies"] = [Reply(x.context(module.tokens), ids) for x, group in pairs for ids in group]
        batch["most_tokens"] = self.tokens * len(batch["replies"])
        if module.has_distribution or module.resamples:
            batch["teacher"] = _distributions(module.teacher, told, texts)
        if module.resamples:
            batch["scores"] = _scores(module.teacher, told, texts)

    def _student(self, module: Any, weight: float, samples: int = 1) -> Generator:
        options = replace(module.teacher.options, candidates=None, resample="whole", system=None, samples=samples)
        return Generator(module.lm, [Weighted(module.guide())] if weight else [], options, False)

    def _students(self, module: Any, prompts: list[Prompt], weight: float, count: int) -> list[list[Ids]]:
        texts = _written(self._student(module, weight, count), prompts, self.tokens)
        return [texts[start : start + count] for start in range(0, len(texts), count)]

    def on_train_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        cache = None if pl_module.has_distribution or pl_module.resamples else self.training
        self._add(pl_module, batch, cache)
        while len(self.training) > getattr(pl_module.data, "reuse_span", 0):
            del self.training[next(iter(self.training))]

    def on_validation_batch_start(self, trainer: Trainer, pl_module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._add(pl_module, batch, None if pl_module.resamples else self.held_out)
        prompts, told = self._keyed(pl_module, batch)
        if pl_module.resamples:
            others = (self._students(pl_module, prompts, 0, self.count), self._taught(pl_module, told, self.held_out))
            batch["other_scores"] = torch.cat([_scores(pl_module.teacher, told, texts) for texts in others], 1)
        if pl_module.ban:
            writers = (self._student(pl_module, weight) for weight in (1, 0))
            batch["samples"] = [[sample.text for sample in one.generate_encoded(prompts)] for one in writers]

    on_test_batch_start = on_validation_batch_start
