"""How much of some guides' effect a file keeps, on replies that the live guides wrote to everyday prompts."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, Self

import torch
from torch import Tensor

from steerlet.data.everyday import everyday_prompts
from steerlet.data.settings import Split
from steerlet.generation.calibration import Budget, kl_divergence
from steerlet.generation.linear import LinearGuide
from steerlet.generation.prompts import conversation, in_chat, in_plain
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.low_rank import Changes, changed
from steerlet.lm.replies import Reply, next_log_probs

_TOKENS = 32
_LEAST_KL = 1e-7  # Below it, there is only rounding to compare.


def everyday_trials(lm: FrozenLM, is_chat: bool, split: Split, count: int) -> Budget:
    """A prompt that is too long for the LM keeps its end.

    Half of the held-out ones are of the kind that no change is fitted on: openings for a chat, and else requests.
    """
    kinds = [is_chat] if split == "train" else [is_chat, not is_chat]
    texts = [text for kind in kinds for text in islice(cycle(everyday_prompts(kind, split)), count // len(kinds))]
    tokens = lm.tokens
    prompts = [in_chat(tokens, conversation(x), thinks=False) if is_chat else in_plain(tokens, x) for x in texts]
    for prompt in prompts if lm.limit else ():
        prompt.ids[:] = tokens.last(prompt.ids, max((lm.limit or 0) - _TOKENS, (lm.limit or 0) // 2))
    return Budget(lm, prompts, _TOKENS, "auto", count)


def guided_replies(trials: Budget, guides: Sequence[LinearGuide]) -> list[Reply]:
    return [Reply(x.context, x.ids or [0]) for x in trials.replies(guides, range(len(trials.prompts)), _TOKENS)]


def live_log_probs(lm: FrozenLM, guides: Sequence[LinearGuide], replies: Sequence[Reply]) -> Tensor:
    with torch.no_grad(), ExitStack() as hooks:
        for guide in guides:
            hooks.enter_context(guide.hook(lm.model))
        return next_log_probs(lm, replies)


@dataclass(frozen=True)
class Fidelity:
    """`effect` is KL(live guides ‖ plain LM), in nats a token. The share kept is 1 − KL(live ‖ other) / `effect`."""

    replies: list[Reply]
    live: Tensor
    effect: float

    @classmethod
    def of(cls, lm: FrozenLM, guides: Sequence[LinearGuide], replies: list[Reply]) -> Self:
        live = live_log_probs(lm, guides, replies)
        return cls(replies, live.cpu(), kl_divergence(live, live_log_probs(lm, [], replies)))

    @property
    def has_effect(self) -> bool:
        return self.effect > _LEAST_KL

    def _kept(self, log_probs: Tensor) -> float:
        return 1 - kl_divergence(self.live, log_probs.cpu()) / self.effect

    def kept_by_changes(self, lm: FrozenLM, changes: Changes) -> float:
        with torch.no_grad(), changed(lm.model, changes):
            return self._kept(next_log_probs(lm, self.replies))

    def kept_by_model(self, model: Any) -> float:
        """A plain `transformers` model, called as anyone would call it."""
        with torch.no_grad():
            rows = (torch.tensor([x.context + x.ids[:-1]], device=model.device) for x in self.replies)
            logits = (model(input_ids=row, use_cache=False).logits[0] for row in rows)
            own = [one[-len(reply.ids) :].float().cpu() for one, reply in zip(logits, self.replies, strict=True)]
        return self._kept(torch.cat(own).log_softmax(-1))
