"""A server in the place of the decoding loop."""

from collections.abc import Collection
from concurrent.futures import Future
from itertools import chain

from steerlet.generation.contract import Batch
from steerlet.keys import Key
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import SERVER_PATIENCE, Sampling
from steerlet.remote.client import Client
from steerlet.remote.identity import check_identity
from steerlet.remote.waiting import Workers, results_of
from steerlet.tokenization.tokens import Ids

_REQUESTS_AT_ONCE = 64

Pending = list[list[Future[Ids]]]


class RemoteSampler:
    """Draws the LM's samples on an inference server.

    A sample's key gives its seed. Whether that gives the same text twice is up to the server.
    """

    def __init__(self, url: str, lm: FrozenLM, patience: float = SERVER_PATIENCE) -> None:
        self.client = Client(url, patience)
        self.lm = lm
        self.workers = Workers(_REQUESTS_AT_ONCE)

    def check(self) -> None:
        """Check that the server runs the LM: at first, and whenever it may have been replaced."""
        if not self.client.is_suspect:
            return
        try:
            check_identity(self.client, self.lm)
        except BaseException:
            self.close()
            raise

    def _sample(self, context: Ids, key: Key, length: int, sampling: Sampling, stops: Collection[int]) -> Ids:
        """One row of `length` tokens. A server that stops at a token which is none of `stops` is asked to go on."""
        ids: Ids = []
        while len(ids) < length and not any(token in stops for token in ids):
            ids += self.client.complete(context + ids, length - len(ids), sampling, (*key, len(ids))).ids
        padding = ids[-1:] * (length - len(ids))
        return ids + padding

    def submit(self, batch: Batch, sampling: Sampling, stops: Collection[int]) -> Pending:
        """Ask for every row of the batch, and do not wait."""
        self.check()
        pending = []
        for context, keys in zip(batch.contexts, batch.keys, strict=True):
            copies = [
                self.workers.submit(self._sample, context, key, batch.new_tokens, sampling, stops) for key in keys
            ]
            pending.append(copies)
        return pending

    def collect(self, pending: Pending) -> list[list[Ids]]:
        """Wait for the rows, as [contexts][copies][tokens]. What follows one of a text's stop tokens means nothing."""
        try:
            # One wait for all: many short ones would never last long enough to poll.
            results_of(list(chain.from_iterable(pending)))
        except BaseException:
            self.close()
            raise
        self.check()
        return [results_of(group) for group in pending]

    def decode(self, batch: Batch, sampling: Sampling) -> list[list[Ids]]:
        return self.collect(self.submit(batch, sampling, batch.lm.stops))

    def close(self) -> None:
        self.client.close()
        self.workers.drop_queued()
