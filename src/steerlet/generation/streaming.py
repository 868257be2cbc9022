"""Text as it is written."""

from collections import abc, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import SimpleQueue
from threading import Event

from steerlet.generation.contract import has
from steerlet.generation.generator import Generator, Sample
from steerlet.generation.prompts import Prompt
from steerlet.generation.watching import settled
from steerlet.lm.devices import selected


@dataclass(frozen=True)
class Piece:
    """More of one sample's text. A sample's pieces, joined, are its `text`.

    Attributes:
        index: The sample's place in what `generate` would give.
        text: What is new. It may be empty in the last piece.
        sample: The whole sample, with its last piece.
    """

    index: int
    text: str
    sample: Sample | None = None


class Teller:
    """Gives `tell` the pieces of one prompt's samples, the first of which has `first` as its index."""

    def __init__(self, generator: Generator, tell: Callable[[Piece], None], first: int = 0) -> None:
        self.tell, self.first, self.finished, self.streams = tell, first, 0, generator.streams
        self.finishers = [one.guide for one in generator.guides if has(one.guide, "finish")]
        self.sent: dict[int, str] = defaultdict(str)

    def listening(self, prompt: Prompt, is_dropped: Callable[[], bool] | None = None) -> Prompt:
        assert prompt.terms
        self.stop, hear = prompt.terms.stop, self._hear if self.streams else None
        return replace(prompt, terms=replace(prompt.terms, hear=hear, is_dropped=is_dropped))

    def _hear(self, index: int, text: str) -> None:
        text = settled(text, self.stop)
        for guide in self.finishers:
            text = guide.settled(text)
        if len(text) > len(sent := self.sent[index]):
            self.sent[index] = text
            self.tell(Piece(self.first + index, text[len(sent) :]))

    def finish(self, sample: Sample) -> None:
        self.tell(Piece(self.first + self.finished, sample.text[len(self.sent.pop(self.finished, "")) :], sample))
        self.finished += 1


def write_told(generator: Generator, prompts: Sequence[Prompt], tellers: Sequence[Teller]) -> None:
    """Each of the prompts is listened to by its teller."""
    for number, sample in enumerate(generator.follow(prompts)):
        tellers[number // generator.options.samples].finish(sample)


def pieces_of(generator: Generator, prompts: Sequence[Prompt]) -> abc.Generator[Piece]:
    """A thread writes them, and stops when the iterator is closed."""
    waiting, closed = SimpleQueue[Piece | None](), Event()

    def tell(piece: Piece) -> None:
        if closed.is_set():
            raise GeneratorExit
        waiting.put(piece)

    def work() -> None:
        tellers = [Teller(generator, tell, row * generator.options.samples) for row in range(len(prompts))]
        pairs = zip(tellers, generator.with_terms(prompts), strict=True)
        with selected(generator.lm.device):
            write_told(generator, [teller.listening(prompt, closed.is_set) for teller, prompt in pairs], tellers)

    with ThreadPoolExecutor(1, "streaming") as thread:
        (done := thread.submit(work)).add_done_callback(lambda _: waiting.put(None))
        try:
            yield from iter(waiting.get, None)
            done.result()
        finally:
            closed.set()
