"""Streaming: text in pieces, as it is generated."""

from collections import abc, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import SimpleQueue
from threading import Event

from steerlet.generation.contract import has
from steerlet.generation.generator import Generator, Sample
from steerlet.generation.prompts import Prompt
from steerlet.generation.stopping import settled
from steerlet.models.devices import selected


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


class Streamer:
    """Calls `emit` with the pieces of one prompt's samples, the first of which has `first` as its index."""

    def __init__(self, generator: Generator, emit: Callable[[Piece], None], first: int = 0) -> None:
        self.emit, self.first, self.finished, self.streams = emit, first, 0, generator.streams
        self.finishers = [one.guide for one in generator.guides if has(one.guide, "finish")]
        self.sent: dict[int, str] = defaultdict(str)

    def subscribed(self, prompt: Prompt, is_dropped: Callable[[], bool] | None = None) -> Prompt:
        assert prompt.params
        self.stop, on_text = prompt.params.stop, self._on_text if self.streams else None
        return replace(prompt, params=replace(prompt.params, on_text=on_text, is_dropped=is_dropped))

    def _on_text(self, index: int, text: str) -> None:
        text = settled(text, self.stop)
        for guide in self.finishers:
            text = guide.settled(text)
        if len(text) > len(sent := self.sent[index]):
            self.sent[index] = text
            self.emit(Piece(self.first + index, text[len(sent) :]))

    def finish(self, sample: Sample) -> None:
        self.emit(Piece(self.first + self.finished, sample.text[len(self.sent.pop(self.finished, "")) :], sample))
        self.finished += 1


def generate_streamed(generator: Generator, prompts: Sequence[Prompt], streamers: Sequence[Streamer]) -> None:
    """Generate, and finish each sample on the streamer of its prompt."""
    for number, sample in enumerate(generator.generate_encoded(prompts)):
        streamers[number // generator.options.samples].finish(sample)


def pieces_of(generator: Generator, prompts: Sequence[Prompt]) -> abc.Generator[Piece]:
    """A thread writes them, and stops when the iterator is closed."""
    waiting, closed = SimpleQueue[Piece | None](), Event()

    def emit(piece: Piece) -> None:
        if closed.is_set():
            raise GeneratorExit
        waiting.put(piece)

    def work() -> None:
        streamers = [Streamer(generator, emit, row * generator.options.samples) for row in range(len(prompts))]
        pairs = zip(streamers, generator.with_params(prompts), strict=True)
        with selected(generator.lm.device):
            generate_streamed(
                generator, [streamer.subscribed(prompt, closed.is_set) for streamer, prompt in pairs], streamers
            )

    with ThreadPoolExecutor(1, "streaming") as thread:
        (done := thread.submit(work)).add_done_callback(lambda _: waiting.put(None))
        try:
            yield from iter(waiting.get, None)
            done.result()
        finally:
            closed.set()
