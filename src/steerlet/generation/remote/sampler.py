"""A server in the place of the decoding loop."""

from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

from steerlet.generation.contract import Batch
from steerlet.generation.remote.client import Client
from steerlet.generation.remote.identity import check_identity
from steerlet.keys import Key
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import SERVER_PATIENCE, Sampling
from steerlet.tokenization.tokens import Ids

_REQUESTS_AT_ONCE = 64

Pending = list[list[Future[Ids]]]


class RemoteSampler:
    """A sample's key gives its seed. Whether that gives the same text twice is up to the server."""

    def __init__(self, url: str, lm: FrozenLM, patience: float = SERVER_PATIENCE) -> None:
        self.client, self.lm, self.pool = Client(url, patience), lm, ThreadPoolExecutor(_REQUESTS_AT_ONCE, "server")

    def _check(self) -> None:
        """At first, and whenever the server may have been replaced."""
        if self.client.is_suspect:
            with ThreadPoolExecutor() as probes:
                try:
                    check_identity(self.client, self.lm, probes.map)
                except BaseException:
                    self.close()
                    raise

    def _sample(self, context: Ids, key: Key, length: int, sampling: Sampling, stops: Collection[int]) -> Ids:
        """A server may stop at more tokens than `stops`, and is then asked to go on. The last token fills the rest."""
        ids: Ids = []
        while len(ids) < length and not any(token in stops for token in ids):
            ids += self.client.complete(context + ids, length - len(ids), sampling, (*key, len(ids))).ids
        return ids + ids[-1:] * (length - len(ids))

    def submit(self, batch: Batch, sampling: Sampling, stops: Collection[int]) -> Pending:
        self._check()
        return [
            [self.pool.submit(self._sample, context, key, batch.new_tokens, sampling, stops) for key in keys]
            for context, keys in zip(batch.contexts, batch.keys, strict=True)
        ]

    def collect(self, pending: Pending) -> list[list[Ids]]:
        """[contexts][copies][tokens]. What follows one of a text's stop tokens means nothing."""
        try:
            found = [[one.result() for one in group] for group in pending]
        except BaseException:
            self.close()
            raise
        self._check()
        return found

    def decode(self, batch: Batch, sampling: Sampling) -> list[list[Ids]]:
        return self.collect(self.submit(batch, sampling, batch.lm.stops))

    def close(self) -> None:
        self.client.close()
        self.pool.shutdown(wait=False, cancel_futures=True)
