"""One thread writes for all requests. Those that are waiting and can share a generator go in one batch."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import Condition, Event, Thread

from steerlet.console import log
from steerlet.generation.generator import Generator
from steerlet.generation.prompts import Prompt
from steerlet.generation.streaming import Piece, Teller, write_told
from steerlet.lm.devices import selected

# Clients that were answered together come back together, a few milliseconds apart.
_SECONDS_TO_GATHER, _MOST_GATHERINGS = 0.01, 5


@dataclass(eq=False)
class Order:
    """A request's prompts, with their terms. `tell` gets its pieces, or what went wrong, on the engine's thread."""

    generator: Generator
    prompts: list[Prompt]
    tell: Callable[[Piece | Exception], None]
    dropped: Event = field(default_factory=Event)


def _fit_together(orders: list[Order]) -> bool:
    """Every row of a batch has room for the longest continuation in it."""
    generator, prompts = orders[0].generator, [prompt for order in orders for prompt in order.prompts]
    resampler = generator.resampler
    new_tokens = max(prompt.terms.new_tokens for prompt in prompts if prompt.terms)
    rows = len(prompts) * resampler.samples * resampler.candidates
    is_alike = all(order.generator is generator for order in orders) and len({x.is_chat for x in prompts}) == 1
    return is_alike and rows <= resampler.batch_size and new_tokens <= generator.room_after(prompts)


class Engine:
    def __init__(self) -> None:
        self.waiting: list[Order] = []
        self.writing: list[Order] = []
        self.changed, self.is_open = Condition(), True
        self.thread = Thread(target=self._work, name="engine", daemon=True)
        self.thread.start()

    def submit(self, order: Order) -> None:
        with self.changed:
            self.waiting = [*(one for one in self.waiting if not one.dropped.is_set()), order]
            self.changed.notify()

    def close(self) -> None:
        with self.changed:
            self.is_open = False
            for order in (*self.waiting, *self.writing):
                order.dropped.set()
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
            wanted, self.waiting = [order for order in self.waiting if not order.dropped.is_set()], []
            for order in wanted:
                joins = not self.writing or _fit_together([*self.writing, order])
                (self.writing if joins else self.waiting).append(order)

    def _write(self, orders: list[Order]) -> None:
        generator, tellers, prompts = orders[0].generator, list[Teller](), []
        for order in orders:
            for row, prompt in enumerate(order.prompts):
                tellers.append(Teller(generator, order.tell, row * generator.options.samples))
                prompts.append(tellers[-1].listening(prompt, order.dropped.is_set))
        with selected(generator.lm.device):
            write_told(generator, prompts, tellers)

    def _work(self) -> None:
        while self.is_open:
            self._take()
            try:
                if self.writing:
                    self._write(self.writing)
            except Exception as error:
                log.exception("A batch of requests failed.")
                for order in self.writing:
                    order.tell(error)
            self.writing = []
