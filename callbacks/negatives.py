"""The generation callback: it adds the frozen LM's samples to each batch, just before the batch is used."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from lightning.pytorch import LightningModule, Trainer

from steerlet.callbacks.sampling import ServedCallback, together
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

Window = tuple[int, int]
Cache = dict[Window, list[Ids]]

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


def _windows(batch: dict[str, Any]) -> list[Window]:
    return list(zip(batch["ids"], batch["refreshes"], strict=True))


class Negatives(ServedCallback):
    """A negative is keyed by the seed, its window, its index and how often the window's negatives have been refreshed.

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
        self.count, self.seed = count, seed
        self.sampling = Sampling(temperature, top_k, top_p)
        self.precision, self.compile, self.overlap = precision, compile, overlap
        self.use_server("negatives", server, patience, precision=precision, compile=compile, overlap=overlap)
        self.training: Cache = {}
        self.validation: Cache = {}
        self.worker: ThreadPoolExecutor | None = None
        self.stream: torch.cuda.Stream | None = None
        self.coming: dict[tuple[Window, ...], Future[Drawn]] = {}
        self.draws_pairs = False
        self.second_half: tuple[list[Window], list[list[Ids]]] = ([], [])

    def _rows(self, lm: FrozenLM, batch: dict[str, Any], new_tokens: int) -> Batch:
        keys: list[list[Key]] = [[(self.seed, "negative", *w, i) for i in range(self.count)] for w in _windows(batch)]
        prompts = (of_prefix(prefix, batch.get("is_templated", False)) for prefix in batch["prefixes"])
        return Batch(lm, [prompt.context(lm.tokens) for prompt in prompts], keys, new_tokens)

    def draw(self, lm: FrozenLM, batch: dict[str, Any], new_tokens: int, reads: bool = False) -> Drawn:
        """The whole batch, even if part is cached: kernels round by shape, and a resume must meet the same shapes."""
        rows = self._rows(in_precision(lm, self.precision, bool(self.compile)), batch, new_tokens)
        if not (reads and rows.lm is lm):
            return Drawn(by_rows(rows, lambda part: decode(part, self.sampling).tolist()))
        real = torch.tensor([[ids + [0] * (new_tokens - len(ids))] for ids in batch["real"]], device=lm.device)

        def recorded(part: Batch, windows: Sequence[int]) -> tuple[torch.Tensor, ...]:
            with lm.running():
                recorder: Any = Recorder(unguided(part))
                written = decode(part, self.sampling, lambda _: recorder)
                reading = read(part.prefill(), real[list(windows)]).beside(recorder.reading(written))
            return written, *vars(reading).values()

        written, *reading = map(torch.cat, zip(*by_contexts(rows, recorded), strict=True))
        return Drawn(written.tolist(), Reading(*reading))

    def _fetch(self, module: EnergyModule, batches: list[dict[str, Any]], cache: Cache) -> None:
        """From the server, what the cache lacks for the first batch. EOS ends a negative: no energy reads on."""
        lm, length = module.lm, module.spec.continuation_tokens
        if all(window in cache for window in _windows(batches[0])):
            return
        lacking = [self._rows(lm, x, length) for x in batches if any(window not in cache for window in _windows(x))]
        stops = [] if lm.tokens.eos is None else [lm.tokens.eos]
        if module.spec.chat:
            stops = lm.for_chat.stops
        for window, negatives in zip(_windows(batches[0]), self.served(lm, lacking, self.sampling, stops), strict=True):
            cache.setdefault(window, negatives)

    def _add(
        self, trainer: Trainer, module: EnergyModule, batches: list[dict[str, Any]], cache: Cache, reads: bool
    ) -> None:
        if self.server:
            together(trainer, lambda: self._fetch(module, batches, cache))
        self.add(module.lm, batches[0], module.spec.continuation_tokens, cache, reads)

    def _draw_aside(self, lm: FrozenLM, *arguments: Any) -> Drawn:
        with selected(lm.device), without_capture(), torch.cuda.stream(self.stream) if self.stream else nullcontext():
            drawn = self.draw(lm, *arguments)
        if self.stream:
            self.stream.synchronize()
            for part in vars(drawn.reading).values() if drawn.reading else ():
                part.record_stream(torch.cuda.default_stream(part.device))
        return drawn

    def _draw_in_pairs(
        self, trainer: Trainer, module: EnergyModule, batch: Any, following: Any, batch_idx: int
    ) -> None:
        """Two batches share each read of the LM's weights, which bounds a CPU at so few rows.

        A batch's half depends on its step alone. Where its partner is missing, as on a resume, it fills both halves,
        so it always meets the same shapes.
        """
        spec = module.spec
        accumulated = trainer.accumulate_grad_batches
        size = len(batch["ids"])
        shape = [spec.prefix_tokens] * size
        if size * self.count > _MOST_PAIRED_ROWS or list(map(len, batch["prefixes"])) != shape:
            return
        is_second = (trainer.global_step * accumulated + batch_idx % accumulated) % 2 == 1
        if not is_second or self.second_half[0] != _windows(batch):
            is_paired = not is_second and following and list(map(len, following["prefixes"])) == shape
            other = following if is_paired else batch
            both = {key: [*batch[key], *other[key]] for key in ("ids", "refreshes", "prefixes", "real")}
            both["is_templated"] = batch.get("is_templated", False)
            negatives = self.draw(module.lm, both, spec.continuation_tokens).negatives
            self.second_half = (_windows(other), negatives[size:])
        self.training.update(zip(_windows(batch), self.second_half[1] if is_second else negatives[:size], strict=True))

    def add(self, lm: FrozenLM, batch: dict[str, Any], new_tokens: int, cache: Cache, reads: bool = False) -> None:
        windows = _windows(batch)
        coming = self.coming.pop(tuple(windows), None) if cache is self.training else None
        if any(window not in cache for window in windows):
            drawn = coming.result() if coming else self.draw(lm, batch, new_tokens, reads)
            batch.update({"reading": drawn.reading} if drawn.reading else {})
            for window, negatives in zip(windows, drawn.negatives, strict=True):
                cache.setdefault(window, negatives)
        batch["negatives"] = [cache[window] for window in windows]

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if self.server:
            return super().setup(trainer, pl_module, stage)
        device = trainer.strategy.root_device
        module = cast(EnergyModule, pl_module)
        is_launch_bound = device.type == "cuda" and not has_static_steps(module.lm.forward, device)
        if stage == "fit" and (is_launch_bound if self.overlap is None else self.overlap):
            if trainer.datamodule:
                trainer.datamodule.batches_ahead = 1
            self.worker = ThreadPoolExecutor(1, "negatives")
            self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        elif stage == "fit" and device.type == "cpu" and hasattr(data := trainer.datamodule, "reuse"):
            self.draws_pairs = data.reuse == 1
            data.batches_ahead = int(self.draws_pairs)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().teardown(trainer, pl_module, stage)
        if self.worker:
            self.worker.shutdown(cancel_futures=True)
        self.worker, self.coming = None, {}

    def on_train_batch_start(self, trainer: Any, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        module = cast(EnergyModule, pl_module)
        data, ahead = trainer.datamodule, batch.pop("following", [])
        following = ahead[0] if ahead else None
        is_reused, length = getattr(data, "reuse", 1) > 1, module.spec.continuation_tokens
        # Readings are not cached, and a resumed run must round as an unbroken one does.
        reads = module.takes_readings and not is_reused
        if self.draws_pairs and not reads:
            self._draw_in_pairs(trainer, module, batch, following, batch_idx)
        self._add(trainer, module, [batch, *ahead], self.training, reads)
        while len(self.training) > (data.reuse_span if is_reused else 0):
            del self.training[next(iter(self.training))]
        if self.worker and following and any(window not in self.training for window in _windows(following)):
            arguments = (module.lm, following, length, reads)
            self.coming = {tuple(_windows(following)): self.worker.submit(self._draw_aside, *arguments)}

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._add(trainer, cast(EnergyModule, pl_module), [batch], self.validation, False)

    def on_test_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        module = cast(EnergyModule, pl_module)
        self._add(trainer, module, [batch], {}, module.takes_readings)
