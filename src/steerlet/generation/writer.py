"""A writer: a chat model that writes training text, here or on a server with OpenAI's routes."""

from collections.abc import Sequence
from functools import cached_property

from steerlet.errors import UserError
from steerlet.generation.contract import Batch
from steerlet.generation.pool import Text
from steerlet.generation.prompts import conversation, in_chat
from steerlet.generation.remote.client import Client
from steerlet.generation.remote.waiting import Workers, results_of
from steerlet.generation.writing import write_replies
from steerlet.keys import Key
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.loading import load_lm
from steerlet.models.settings import SERVER_PATIENCE

_REQUESTS_AT_ONCE = 16


class LocalWriter:
    """It is loaded when first needed, so a checkpoint opens without it."""

    def __init__(self, name: str, device: str, trust_remote_code: bool) -> None:
        self.name = name
        self.device = device
        self.trust_remote_code = trust_remote_code

    @cached_property
    def lm(self) -> FrozenLM:
        lm = load_lm(self.name, device=self.device, trust_remote_code=self.trust_remote_code)
        if not lm.tokens.tokenizer.chat_template:
            raise UserError(f"model.writer must be a chat model, and {self.name} has no chat template.")
        return lm.for_chat

    def check(self) -> None:
        self.lm.warm_up()

    def answers(self, requests: Sequence[str], keys: Sequence[Key], tokens: int) -> list[str]:
        lm = self.lm
        contexts = [in_chat(lm.tokens, conversation(request), thinks=False).ids for request in requests]
        lm.check_room(max(map(len, contexts)), tokens, "a request to model.writer", "Lower --data.max_tokens.")
        groups = write_replies(Batch(lm, contexts, [[key] for key in keys], tokens))
        return [lm.tokens.decode(Text.of(group[0].ids, lm).ids) for group in groups]


class ServedWriter:
    """The first model that the server lists."""

    def __init__(self, url: str) -> None:
        self.client = Client(url, SERVER_PATIENCE)
        self.workers = Workers(_REQUESTS_AT_ONCE)

    def check(self) -> None:
        self.client.choose_model("", 0)

    def answers(self, requests: Sequence[str], keys: Sequence[Key], tokens: int) -> list[str]:
        pairs = zip(requests, keys, strict=True)
        pending = [self.workers.submit(self.client.chat, request, tokens, key) for request, key in pairs]
        try:
            return results_of(pending)
        finally:
            self.workers.drop_queued()


Writer = LocalWriter | ServedWriter


def writer_of(name: str, device: str, trust_remote_code: bool) -> Writer:
    """From a model's name, or a server's address."""
    if "://" in name:
        return ServedWriter(name)
    return LocalWriter(name, device, trust_remote_code)
