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
        self.emit = emit
        self.first = first
        self.streams = generator.streams
        self.finishers = [weighted.guide for weighted in generator.guides if has(weighted.guide, "finish")]
        self.finished = 0  # So many of the prompt's samples are whole.
        self.sent: dict[int, str] = defaultdict(str)  # The text that has gone out, by sample

    def subscribed(self, prompt: Prompt, is_dropped: Callable[[], bool] | None = None) -> Prompt:
        """The prompt, set to report its text to this streamer. Writing stops once `is_dropped` is true."""
        assert prompt.params
        self.stop = prompt.params.stop
        on_text = self._on_text if self.streams else None
        return replace(prompt, params=replace(prompt.params, on_text=on_text, is_dropped=is_dropped))

    def _on_text(self, index: int, text: str) -> None:
        """Emit what is new in a sample's text so far, and sure to stay."""
        text = settled(text, self.stop)
        for guide in self.finishers:
            text = guide.settled(text)
        new_text = text[len(self.sent[index]) :]
        if new_text:
            self.sent[index] = text
            self.emit(Piece(self.first + index, new_text))

    def finish(self, sample: Sample) -> None:
        """Emit the last piece of the prompt's next sample."""
        sent = self.sent.pop(self.finished, "")
        self.emit(Piece(self.first + self.finished, sample.text[len(sent) :], sample))
        self.finished += 1


def generate_streamed(generator: Generator, prompts: Sequence[Prompt], streamers: Sequence[Streamer]) -> None:
    """Generate, and finish each sample on the streamer of its prompt."""
    for number, sample in enumerate(generator.generate_encoded(prompts)):
        streamers[number // generator.options.samples].finish(sample)


def pieces_of(generator: Generator, prompts: Sequence[Prompt]) -> abc.Generator[Piece]:
    """The samples' pieces as they come. A thread writes them, and stops when the iterator is closed."""
    waiting: SimpleQueue[Piece | None] = SimpleQueue()  # None follows the last piece.
    closed = Event()

    def emit(piece: Piece) -> None:
        if closed.is_set():  # Nobody reads any more. This ends the whole call, and not only the rows being written.
            raise GeneratorExit
        waiting.put(piece)

    def write() -> None:
        streamers = []
        subscribed = []
        for row, prompt in enumerate(generator.with_params(prompts)):
            streamer = Streamer(generator, emit, first=row * generator.options.samples)
            streamers.append(streamer)
            subscribed.append(streamer.subscribed(prompt, closed.is_set))
        with selected(generator.lm.device):  # A new thread starts on device 0.
            generate_streamed(generator, subscribed, streamers)

    with ThreadPoolExecutor(1, "streaming") as thread:
        writing = thread.submit(write)
        writing.add_done_callback(lambda _: waiting.put(None))
        try:
            yield from iter(waiting.get, None)
            writing.result()  # It raises what the thread raised.
        finally:
            closed.set()
