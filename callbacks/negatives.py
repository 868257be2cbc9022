"""An energy's generation callback: it adds the frozen LM's samples to each batch, just before the batch is used."""

from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import torch
from lightning.pytorch import LightningModule, Trainer

from steerlet.callbacks.sampling import ServedCallback, together
from steerlet.callbacks.trained import data_of
from steerlet.datamodules.loaders import ExampleBatch
from steerlet.errors import require_at_least
from steerlet.generation.contract import Batch, unguided
from steerlet.generation.loop import decode
from steerlet.generation.parts import by_contexts, by_rows
from steerlet.generation.prompts import of_prefix
from steerlet.guides.energy.guide import EnergySpec
from steerlet.keys import Key
from steerlet.lm.frozen import FrozenLM
from steerlet.lm.graphs import has_static_steps, without_capture
from steerlet.lm.reading import Reading, Recorder, read
from steerlet.lm.variants import in_precision
from steerlet.models.devices import selected
from steerlet.models.settings import SERVER_PATIENCE, Precision, Sampling
from steerlet.tokenization.tokens import Ids

#: A window of text is a prefix with its real continuation. This is its id, and how often its negatives were refreshed.
Window = tuple[int, int]
#: Each window's negatives
Cache = dict[Window, list[Ids]]

# Up to so many samples in a batch, reading the LM's weights bounds a CPU.
_MOST_PAIRED_ROWS = 32


class EnergyModule(Protocol):
    """What the callback needs of a LightningModule."""

    @property
    def lm(self) -> FrozenLM: ...

    @property
    def spec(self) -> EnergySpec: ...

    @property
    def takes_readings(self) -> bool:
        """Whether it scores from the LM's own states, which the callback then adds to the batch."""


@dataclass(frozen=True)
class Drawn:
    """Each window's negatives, and for the light energy what the LM made of its real continuation and of them."""

    negatives: list[list[Ids]]
    reading: Reading | None = None


class _PairedBatch(NamedTuple):
    """The second batch of a pair, whose negatives were drawn with those of the first."""

    windows: list[Window]
    negatives: list[list[Ids]]


def _windows(batch: ExampleBatch) -> list[Window]:
    return list(zip(batch["ids"], batch["epochs"], strict=True))


def _is_cached(batch: ExampleBatch, cache: Cache) -> bool:
    return all(window in cache for window in _windows(batch))


def _prefix_lengths(batch: ExampleBatch) -> list[int]:
    return [len(prefix) for prefix in batch["prefixes"]]


def _joined(first: ExampleBatch, second: ExampleBatch) -> ExampleBatch:
    """Two batches as one, with the columns that drawing reads."""
    joined: ExampleBatch = {"is_templated": first.get("is_templated", False)}
    for column in ("ids", "epochs", "prefixes", "real"):
        joined[column] = [*first[column], *second[column]]
    return joined


def _stop_tokens(module: EnergyModule) -> Collection[int]:
    """The tokens after which a server need not write on, since no energy reads on."""
    if module.spec.chat:
        return module.lm.for_chat.stops
    eos = module.lm.tokens.eos
    return [] if eos is None else [eos]


class Negatives(ServedCallback):
    """The LM's samples, which the energy learns to tell from real text.

    A negative is keyed by the seed, its window, its index and how often the window's negatives have been refreshed.
    So there is no state to save. The caches only spare work: what a resume finds missing is drawn again, the same.
    """

    def __init__(
        self,
        count: int = 2,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int = 0,
        precision: Precision | None = None,
        compile: bool | None = None,
        overlap: bool | None = None,
        server: str | None = None,
        patience: float = SERVER_PATIENCE,
    ) -> None:
        """The LM's samples that the energy learns to tell from real text.

        NCE learns the ratio to whatever made them, so only the defaults give the paper's joint model.

        Args:
            count: Negatives for each prefix.
            temperature: Divides the LM's logits.
            top_k: Sample among this many of the likeliest tokens; 0 is all.
            top_p: Sample among the fewest likeliest tokens that hold this much probability.
            seed: Keys the draws.
            precision: Of the LM while it samples. By default fp32 on a CPU, and bf16 on a GPU.
            compile: Compile the LM's decoding step.
            overlap: Sample the next batch's negatives while this one trains, with no CUDA graphs. By default on a GPU,
                for an LM whose step cannot be such a graph.
            server: The address of an inference server that runs the LM, to sample there.
            patience: The seconds for which a server that fails is tried again.
        """
        require_at_least(1, "negatives", count=count)
        self.count = count
        self.seed = seed
        self.sampling = Sampling(temperature, top_k, top_p)
        self.precision = precision
        self.compile = compile
        self.overlap = overlap
        self.use_server("negatives", server, patience, precision=precision, compile=compile, overlap=overlap)
        self.training: Cache = {}
        self.validation: Cache = {}
        # With `overlap`: the thread and the CUDA stream that sample ahead, and their work by its batch's windows
        self.worker: ThreadPoolExecutor | None = None
        self.stream: torch.cuda.Stream | None = None
        self.pending: dict[tuple[Window, ...], Future[Drawn]] = {}
        # On a CPU, two batches are sampled for at once.
        self.draws_pairs = False
        self.second_half = _PairedBatch([], [])

    def _rows(self, lm: FrozenLM, batch: ExampleBatch, new_tokens: int) -> Batch:
        """The rows to decode: `count` for each window."""
        keys: list[list[Key]] = []
        for window in _windows(batch):
            keys.append([(self.seed, "negative", *window, index) for index in range(self.count)])
        is_templated = batch.get("is_templated", False)
        contexts = [of_prefix(prefix, is_templated).context(lm.tokens) for prefix in batch["prefixes"]]
        return Batch(lm, contexts, keys, new_tokens)

    def draw(self, lm: FrozenLM, batch: ExampleBatch, new_tokens: int, reads: bool = False) -> Drawn:
        """Sample a batch's negatives. With `reads`, also note the LM's states, if it samples in its own precision.

        It draws all of a batch, even if part is cached: kernels round by shape, and a resume must meet the same ones.
        """
        sampling_lm = in_precision(lm, self.precision, bool(self.compile))
        rows = self._rows(sampling_lm, batch, new_tokens)
        if reads and sampling_lm is lm:
            return self._draw_and_read(rows, batch["real"])
        return Drawn(by_rows(rows, lambda part: decode(part, self.sampling).tolist()))

    def _draw_and_read(self, rows: Batch, real_continuations: list[Ids]) -> Drawn:
        padded = [ids + [0] * (rows.new_tokens - len(ids)) for ids in real_continuations]
        real = torch.tensor(padded, device=rows.lm.device)[:, None]  # [windows, 1, new_tokens]

        def draw_part(part: Batch, window_indices: Sequence[int]) -> tuple[torch.Tensor, Reading]:
            with rows.lm.running():
                recorder: Any = Recorder(unguided(part))  # It has only the part of a state that the loop calls.
                negatives = decode(part, self.sampling, lambda _: recorder)  # [windows, count, new_tokens]
                real_reading = read(part.prefill(), real[list(window_indices)])
                return negatives, real_reading.beside(recorder.reading(negatives))

        negatives, readings = zip(*by_contexts(rows, draw_part), strict=True)
        reading = Reading(
            states=torch.cat([part.states for part in readings]),
            log_probs=torch.cat([part.log_probs for part in readings]),
            entropies=torch.cat([part.entropies for part in readings]),
        )
        return Drawn(torch.cat(negatives).tolist(), reading)

    def _fetch(self, module: EnergyModule, batches: list[ExampleBatch], cache: Cache) -> None:
        """Cache the first batch's negatives from the server, and ask it for those of the other batches."""
        if _is_cached(batches[0], cache):
            return
        new_tokens = module.spec.continuation_tokens
        requests = [self._rows(module.lm, batch, new_tokens) for batch in batches if not _is_cached(batch, cache)]
        groups = self.served(module.lm, requests, self.sampling, _stop_tokens(module))
        for window, negatives in zip(_windows(batches[0]), groups, strict=True):
            cache.setdefault(window, negatives)

    def _add(
        self, trainer: Trainer, module: EnergyModule, batches: list[ExampleBatch], cache: Cache, reads: bool
    ) -> None:
        """Add negatives to the first batch. The others are those that follow it."""
        if self.server:
            together(trainer, lambda: self._fetch(module, batches, cache))
        self.add(module.lm, batches[0], module.spec.continuation_tokens, cache, reads)

    def _draw_in_background(self, lm: FrozenLM, batch: ExampleBatch, new_tokens: int, reads: bool) -> Drawn:
        on_stream = torch.cuda.stream(self.stream) if self.stream else nullcontext()
        with selected(lm.device), without_capture(), on_stream:
            drawn = self.draw(lm, batch, new_tokens, reads)
        if self.stream:
            self.stream.synchronize()
            if drawn.reading:
                # Training reads these on another stream, and the allocator must not reuse them before it has.
                for tensor in vars(drawn.reading).values():
                    tensor.record_stream(torch.cuda.default_stream(tensor.device))
        return drawn

    def _draw_in_pairs(
        self,
        trainer: Trainer,
        module: EnergyModule,
        batch: ExampleBatch,
        next_batch: ExampleBatch | None,
        batch_idx: int,
    ) -> None:
        """Cache a batch's negatives, drawn with its partner's, so that the two share each read of the LM's weights.

        Whether a batch is the first or second half depends on its step alone. Where its partner is missing, as on a
        resume, it fills both halves, so it always meets the same shapes.
        """
        size = len(batch["ids"])
        full_lengths = [module.spec.prefix_tokens] * size
        if size * self.count > _MOST_PAIRED_ROWS or _prefix_lengths(batch) != full_lengths:
            return
        accumulated = trainer.accumulate_grad_batches
        batches_before = trainer.global_step * accumulated + batch_idx % accumulated
        is_first = batches_before % 2 == 0
        if is_first or self.second_half.windows != _windows(batch):
            partner = batch
            if is_first and next_batch and _prefix_lengths(next_batch) == full_lengths:
                partner = next_batch
            both_halves = self.draw(module.lm, _joined(batch, partner), module.spec.continuation_tokens).negatives
            self.second_half = _PairedBatch(_windows(partner), both_halves[size:])
        negatives = both_halves[:size] if is_first else self.second_half.negatives
        self.training.update(zip(_windows(batch), negatives, strict=True))

    def add(self, lm: FrozenLM, batch: ExampleBatch, new_tokens: int, cache: Cache, reads: bool = False) -> None:
        """Set the batch's `negatives`, from the cache or by drawing them, and its `reading` where one was made."""
        windows = _windows(batch)
        future = None
        if cache is self.training:
            future = self.pending.pop(tuple(windows), None)
        if not _is_cached(batch, cache):
            drawn = future.result() if future else self.draw(lm, batch, new_tokens, reads)
            if drawn.reading:
                batch["reading"] = drawn.reading
            for window, negatives in zip(windows, drawn.negatives, strict=True):
                cache.setdefault(window, negatives)
        batch["negatives"] = [cache[window] for window in windows]

    def _overlaps(self, module: EnergyModule, device: torch.device) -> bool:
        if self.overlap is not None:
            return self.overlap
        # With no CUDA graph, sampling waits for its kernels' launches, and leaves the GPU idle.
        return device.type == "cuda" and not has_static_steps(module.lm.forward, device)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if self.server or stage != "fit":
            return
        device = trainer.strategy.root_device
        data = data_of(trainer)  # Under a plain Trainer, it may be None or a user's own.
        if self._overlaps(cast(EnergyModule, pl_module), device):
            if data:
                data.batches_ahead = 1
            self.worker = ThreadPoolExecutor(1, "negatives")
            self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        elif device.type == "cpu" and hasattr(data, "reuse"):
            self.draws_pairs = data.reuse == 1
            data.batches_ahead = 1 if self.draws_pairs else 0

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if self.worker:
            self.worker.shutdown(cancel_futures=True)
        self.worker = None
        self.pending = {}

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: ExampleBatch, batch_idx: int
    ) -> None:
        module = cast(EnergyModule, pl_module)
        data = data_of(trainer)
        following = batch.pop("following", [])
        next_batch = following[0] if following else None
        is_reused = getattr(data, "reuse", 1) > 1
        # Readings are not cached, and a resumed run must round as an unbroken one does.
        reads = module.takes_readings and not is_reused
        if self.draws_pairs and not reads:
            self._draw_in_pairs(trainer, module, batch, next_batch, batch_idx)
        self._add(trainer, module, [batch, *following], self.training, reads)

        cache_size = data.reuse_span if is_reused else 0
        while len(self.training) > cache_size:
            oldest = next(iter(self.training))
            del self.training[oldest]

        if self.worker and next_batch and not _is_cached(next_batch, self.training):
            new_tokens = module.spec.continuation_tokens
            future = self.worker.submit(self._draw_in_background, module.lm, next_batch, new_tokens, reads)
            self.pending = {tuple(_windows(next_batch)): future}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: ExampleBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._add(trainer, cast(EnergyModule, pl_module), [batch], self.validation, reads=False)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: ExampleBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        module = cast(EnergyModule, pl_module)
        self._add(trainer, module, [batch], cache={}, reads=module.takes_readings)
