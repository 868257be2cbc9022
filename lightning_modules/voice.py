"""The `voice` recipe: an adapter that learns from someone's writing."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import cycle, islice
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor

from steerlet.calibration.strength import MostKl, StrengthBudget, most_kl
from steerlet.calibration.trials import TRIAL_PROMPTS
from steerlet.callbacks.sampler import Sampler, sampler_among
from steerlet.data.messages import Chat
from steerlet.datamodules.prose import ProseDataModule
from steerlet.errors import UserError
from steerlet.generation.prompts import Prompt
from steerlet.guides.adapter import Adapter
from steerlet.guides.voice.guide import Voice, VoiceSpec
from steerlet.guides.voice.requests import Requests
from steerlet.keys import digest
from steerlet.lightning_modules.adapter import AdapterModule
from steerlet.lightning_modules.objectives.base import Objective
from steerlet.lightning_modules.objectives.text import RealText
from steerlet.replies.writer import Writer, writer_of
from steerlet.tokenization.tokens import Ids

#: So many pieces of the writing show which words are its names, and which are common in it.
_PIECES_READ = 4096
_NEGATIVE_TOKENS = 96
#: A piece may grow by a token or two when it is cut anew, and by the token that ends it.
_GROWTH_OF_A_PIECE = 4
#: The share of a run that learns by likelihood alone. A step of NCE costs three of those.
_SHARE_OF_PLAIN_STEPS = 0.7
#: The length that this share is taken of, where the run has none
_STEPS_OF_AN_ENDLESS_RUN = 100


class VoiceModule(AdapterModule):
    """Trains an adapter on someone's writing, by the `RealText` objective."""

    recipe = "voice"
    default_lr = 4e-3
    guide_type = Voice
    spec: VoiceSpec
    #: [2]: a token's mean log q − log p in the LM's held-out texts, and in the writer's. They scale the voice's score.
    poles: Tensor

    def __init__(self, writer: str | None = None, rank: int = 16, kl: MostKl | None = None, **kwargs: Any) -> None:
        """The voice.

        Args:
            writer: A larger chat model that writes a request for each piece of your text: a Hugging Face id, a folder,
                or the address of a server with OpenAI's routes, which is then sent that text. By default, a request is
                made from the piece's own words.
            rank: Of the adapter.
            kl: Weight 1 has at most this KL from the LM on requests for writing, in nats a token. `auto` is 0.3 in a
                chat, and otherwise 1. By default there is no such limit.
        """
        super().__init__(**kwargs)
        self.writer_name = writer
        self.asked_kl = kl
        self.add_adapter(rank)
        self.register_buffer("poles", torch.zeros(2))

    def configure_callbacks(self) -> list[Callback]:
        if self.generation_callback:
            return []
        return [Sampler(_NEGATIVE_TOKENS)]

    def task_of(self, data: ProseDataModule, callbacks: Sequence[Callback]) -> dict[str, Any]:  # type: ignore[override]
        sampler = sampler_among(callbacks, _NEGATIVE_TOKENS)
        self.user_requests = sampler.prompts
        is_chat = self.uses_template(data)
        longest_reply = max(data.max_tokens + _GROWTH_OF_A_PIECE, sampler.tokens)
        room = (self.lm.limit or sys.maxsize) - longest_reply
        if room < 1:
            raise UserError(f"the LM's context holds {self.lm.limit:,} tokens. Lower --negatives.tokens.")
        if self.writer_name and not is_chat:
            raise UserError(f"model.writer writes requests, and {self.lm.name} is not read as a chat model.")
        self.requests = Requests(self.tokens, is_chat, data.chat_template_kwargs, room)
        return {"chat": is_chat, "piece_tokens": data.max_tokens}

    def build(self, chat: bool = False, piece_tokens: int = 0, **_: Any) -> None:
        self.spec = replace(self.spec, chat=chat, piece_tokens=piece_tokens)

    def fingerprint(self) -> dict[str, str]:
        return {**super().fingerprint(), "prompts": digest(repr(self.user_requests))}

    @cached_property
    def sampled_pieces(self) -> list[Ids]:
        """The token ids of pieces from all over the training split."""
        pieces = []
        for example in self.data.some_examples(_PIECES_READ):
            pieces.append([int(token) for token in example["tokens"]])
        return pieces

    def _writer(self) -> Writer | None:
        """The model that `model.writer` names, once it is known to work."""
        if self.writer_name is None:
            return None
        writer = writer_of(self.writer_name, self.lm.device, self.trust_remote_code)
        writer.check()
        return writer

    def _has_negatives(self) -> bool:
        """Whether the steps of likelihood alone are over, so that NCE joins in."""
        plain_steps = self.sampler.plain_steps
        if plain_steps is None:
            total_steps = self.total_steps or _STEPS_OF_AN_ENDLESS_RUN
            plain_steps = round(_SHARE_OF_PLAIN_STEPS * total_steps)
        return self.global_step >= plain_steps

    def build_objective(self) -> Objective:
        return RealText(self, self.requests, self.sampled_pieces, self._writer(), self._has_negatives)

    def guide(self) -> Adapter:
        voice = super().guide()
        voice.spec = replace(self.spec, poles=self.poles.tolist())
        return voice

    def shown_prompts(self, count: int) -> list[Prompt]:
        """The user's requests, or else requests on the subjects of their texts. They repeat where there are few."""
        requests: Sequence[str | Chat] = self.user_requests
        if not requests:
            requests = [self.requests.on_keywords(ids, key) for key, ids in enumerate(self.sampled_pieces[:count])]
        return [self.requests.prompt(request) for request in islice(cycle(requests), count)]

    def strongest_within_recipe_budget(self, adapter: Adapter, most: float) -> float:
        """The largest strength up to `most` that keeps to `model.kl`."""
        if self.asked_kl is None:
            return most
        kl = most_kl(self.asked_kl, self.spec.chat)
        budget = StrengthBudget(self.running_lm, self.shown_prompts(TRIAL_PROMPTS), self.sampler.tokens, kl)
        return min(budget.scale_at_kl(adapter.times, signs=[1]), most)

    def on_validation_epoch_end(self) -> None:
        super().on_validation_epoch_end()
        if not self.trainer.sanity_checking:
            self.poles.copy_(RealText.poles(self.held_out.gathered))
