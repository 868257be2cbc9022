"""The two sides of each workload that trains. Both run the real modules under Lightning, and time only its steps."""

import json
import random
import time
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from sides import Bench, Work, stock_samples

from steerlet.callbacks.negatives import Drawn, Negatives
from steerlet.data.words import read_words
from steerlet.datamodules.triplets import TripletDataModule
from steerlet.datamodules.windows import WindowDataModule
from steerlet.lightning_modules.bridge_encoder import BridgeEncoder
from steerlet.lightning_modules.energy import ResidualEnergy
from steerlet.lm.reading import Reading


class _Timer(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.start = time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.device.type == "cuda":
            torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.start


def _corpus(bench: Bench, documents: int) -> str:
    """Each document has 18 sentences of 20 words."""
    rng, words = random.Random(0), read_words("weather").words
    for split, count in {"train": documents, "validation": 1, "test": 1}.items():
        rows = [{"sentences": [" ".join(rng.choices(words, k=20)) for _ in range(18)]} for _ in range(count)]
        (bench.folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(bench.folder)


def _fit(bench: Bench, module: Any, data: Any, steps: int, *callbacks: Callback) -> float:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    timer = _Timer()
    options = {"accelerator": bench.device, "devices": 1, "max_steps": steps, "limit_val_batches": 0}
    Trainer(callbacks=[timer, *callbacks], **options, **quiet).fit(module, datamodule=data)
    return timer.seconds


class _StockNegatives(Negatives):
    """`transformers.generate`, and then one stock pass over each whole text, with only the logits that are needed."""

    model: Any

    def draw(self, lm: Any, batch: dict[str, Any], new_tokens: int, reads: bool = False) -> Drawn:
        given = torch.tensor([lm.tokens.context(prefix) for prefix in batch["prefixes"]], device=lm.device)
        written = stock_samples(self.model, given, self.count, new_tokens).unflatten(0, (len(given), -1))
        real = torch.tensor([[ids + [0] * (new_tokens - len(ids))] for ids in batch["real"]], device=lm.device)
        parts = []
        for prefix, texts in zip(given, torch.cat([real, written], dim=1), strict=True):
            with torch.no_grad():
                whole = torch.cat([prefix.expand(len(texts), -1), texts], dim=1)
                output = self.model(whole, output_hidden_states=True, use_cache=False, logits_to_keep=new_tokens + 1)
            law = torch.distributions.Categorical(logits=output.logits[:, :-1].float(), validate_args=False)
            parts.append((output.hidden_states[-1][:, -new_tokens:].float(), law.log_prob(texts), law.entropy()))
        return Drawn(written.tolist(), Reading(*map(torch.stack, zip(*parts, strict=True))))


def light_step(bench: Bench, is_stock: bool) -> Work:
    module, source = ResidualEnergy(bench.name, "light", schedule="constant"), _corpus(bench, 8)
    if is_stock:
        negatives = _StockNegatives(count=16, overlap=False)
        negatives.model = bench.stock()
    else:
        negatives = Negatives(count=16, precision=bench.precision, compile=bench.compile, overlap=False)

    def step(tokens: int) -> float:
        data = WindowDataModule(120, tokens, source=source, batch_size=4)
        module.task = None  # The first, short call has another length.
        return _fit(bench, module, data, 1, negatives)

    return step


class _Cached(TripletDataModule):
    is_brief = False  # The short call that warms up builds the features.


class _Uncached(_Cached):
    def collate(self, examples: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super().collate(examples)
        texts = {found.identity: found.outline.sentences for found in self.featured(self.selection.some())}
        chosen = zip(examples, batch["places"].tolist(), strict=True)
        sentences = [texts[example["document"]][place] for example, places in chosen for place in places]
        return {**batch, "features": self.reader.features(sentences).view_as(batch["features"])}


def encoder_epoch(bench: Bench, is_cached: bool) -> Work:
    """Its work is given the triplets of an epoch, which has at most 256."""
    module = BridgeEncoder(bench.name, schedule="constant")
    data = (_Cached if is_cached else _Uncached)(source=_corpus(bench, 16))

    def epoch(triplets: int) -> float:
        data.batch_size = min(triplets, 128)
        return _fit(bench, module, data, triplets // data.batch_size)

    return epoch
