"""A writer: a chat model that writes training text, here or on a server with OpenAI's routes."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import torch

from steerlet.data.messages import Chat
from steerlet.errors import UserError
from steerlet.generation.contract import Batch
from steerlet.generation.pool import Text
from steerlet.generation.prompts import conversation, in_chat
from steerlet.keys import Key
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.models.devices import multiplies_in_bf16
from steerlet.models.settings import SERVER_PATIENCE, Precision, Sampling
from steerlet.remote.client import Client
from steerlet.remote.waiting import Workers, results_of
from steerlet.replies.drawing import default_sampling, write_replies

_REQUESTS_AT_ONCE = 16


class Answer(NamedTuple):
    """A writer's answer to a request. It has `ended` unless it was cut at the most tokens."""

    text: str
    ended: bool


class LocalWriter:
    """A writer in this process. `load` is called when its LM is first needed, so a checkpoint opens without that."""

    def __init__(self, load: Callable[[], FrozenLM]) -> None:
        self.load = load

    @cached_property
    def lm(self) -> FrozenLM:
        lm = self.load()
        if not lm.tokens.tokenizer.chat_template:
            raise UserError(f"model.writer must be a chat model, and {lm.name} has no chat template.")
        return lm.for_chat

    def check(self) -> None:
        """Load the LM now, so that a wrong one is refused before training."""
        self.lm.warm_up()

    def answers(
        self, requests: Sequence[str | Chat], keys: Sequence[Key], tokens: int, temperature: float = 1.0
    ) -> list[Answer]:
        """An answer of up to `tokens` to each request, drawn by its key. A temperature of 0 is greedy."""
        lm = self.lm
        contexts = [in_chat(lm.tokens, conversation(request), thinks=False).ids for request in requests]
        lm.check_room(max(map(len, contexts)), tokens, "a request to model.writer", "Give shorter texts.")
        sampling = Sampling(top_k=1)
        if temperature > 0:
            sampling = replace(default_sampling(lm), temperature=temperature)
        batch = Batch(lm, contexts, [[key] for key in keys], tokens)
        answers = []
        for (reply,) in write_replies(batch, sampling=sampling):
            text = Text.of(reply.ids, lm)
            answers.append(Answer(lm.tokens.decode(text.ids).strip(), text.ended))
        return answers


class ServedWriter:
    """A writer on a server: the first model that the server lists."""

    def __init__(self, url: str) -> None:
        self.client = Client(url, SERVER_PATIENCE)
        self.workers = Workers(_REQUESTS_AT_ONCE)

    def check(self) -> None:
        """Ask the server for its model, so that a wrong address is refused before training."""
        self.client.choose_model(name="", vocabulary_size=0)  # A chat's reply has no token ids to check.

    def answers(
        self, requests: Sequence[str | Chat], keys: Sequence[Key], tokens: int, temperature: float = 1.0
    ) -> list[Answer]:
        """An answer of up to `tokens` to each request, with a seed from its key."""
        pending = []
        for request, key in zip(requests, keys, strict=True):
            messages = conversation(request).turns
            pending.append(self.workers.submit(self.client.chat, messages, tokens, temperature, key))
        try:
            return [Answer(message.text, message.ended) for message in results_of(pending)]
        finally:
            self.workers.drop_queued()


Writer = LocalWriter | ServedWriter


def writer_of(name: str, device: torch.device, trust_remote_code: bool) -> Writer:
    """The writer that a model's name or a server's address stands for."""
    if "://" in name:
        return ServedWriter(name)
    # A writer needs no exact arithmetic, so it takes the quickest.
    precision: Precision | None = "bf16" if multiplies_in_bf16(device) else None
    return LocalWriter(partial(load_lm, name, device=device, precision=precision, trust_remote_code=trust_remote_code))
