"""One thread writes for all requests. Those that are waiting and can share a generator go in one batch."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Condition, Event, Thread

from steerlet.console import log
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt
from steerlet.generation.streaming import Piece, Streamer, generate_streamed
from steerlet.models.devices import selected

# Clients that were answered together come back together, a few milliseconds apart.
_SECONDS_TO_GATHER, _MOST_GATHERINGS = 0.01, 5


@dataclass(eq=False)
class PendingRequest:
    """A request's prompts, with their params. `emit` gets its pieces, or what went wrong, on the engine's thread."""

    generator: Generator
    prompts: list[Prompt]
    emit: Callable[[Piece | Exception], None]
    dropped: Event = field(default_factory=Event)


def _fit_together(requests: list[PendingRequest]) -> bool:
    """Every row of a batch has room for the longest continuation in it."""
    generator, prompts = requests[0].generator, [prompt for request in requests for prompt in request.prompts]
    resampler = generator.resampler
    new_tokens = max(prompt.params.new_tokens for prompt in prompts if prompt.params)
    rows = len(prompts) * resampler.samples * resampler.candidates
    is_alike = all(request.generator is generator for request in requests) and len({x.is_chat for x in prompts}) == 1
    return is_alike and rows <= resampler.batch_size and new_tokens <= generator.room_after(prompts)


class Engine:
    def __init__(self) -> None:
        self.waiting: list[PendingRequest] = []
        self.writing: list[PendingRequest] = []
        self.changed, self.is_open = Condition(), True
        self.thread = Thread(target=self._work, name="engine", daemon=True)
        self.thread.start()

    def submit(self, request: PendingRequest) -> None:
        with self.changed:
            self.waiting = [*(one for one in self.waiting if not one.dropped.is_set()), request]
            self.changed.notify()

    def close(self) -> None:
        with self.changed:
            self.is_open = False
            for request in (*self.waiting, *self.writing):
                request.dropped.set()
            self.changed.notify()
        self.thread.join()

    def _take(self) -> None:
        with self.changed:
            self.changed.wait_for(lambda: self.waiting or not self.is_open)
        for _ in range(_MOST_GATHERINGS):
            count = len(self.waiting)
            time.sleep(_SECONDS_TO_GATHER)
            if len(self.waiting) == count:
                break
        with self.changed:
            wanted, self.waiting = [request for request in self.waiting if not request.dropped.is_set()], []
            for request in wanted:
                joins = not self.writing or _fit_together([*self.writing, request])
                (self.writing if joins else self.waiting).append(request)

    def _write(self, requests: list[PendingRequest]) -> None:
        generator, streamers, prompts = requests[0].generator, list[Streamer](), []
        for request in requests:
            for row, prompt in enumerate(request.prompts):
                streamers.append(Streamer(generator, request.emit, row * generator.options.samples))
                prompts.append(streamers[-1].subscribed(prompt, request.dropped.is_set))
        with selected(generator.lm.device):
            generate_streamed(generator, prompts, streamers)

    def _work(self) -> None:
        while self.is_open:
            self._take()
            try:
                if self.writing:
                    self._write(self.writing)
            except Exception as error:
                log.exception("A batch of requests failed.")
                for request in self.writing:
                    request.emit(error)
            self.writing = []
