"""A voice's training beside TRL's `SFTTrainer`, in reply tokens a second. It needs `pip install trl`.

Both learn the same requests and replies by likelihood, at the same rank, batch size, precision and threads. The first
step is not timed. The anchor's own replies are written before it, and are not counted as tokens.
"""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import datasets
import peft
import torch
import transformers
import trl
from lightning.pytorch import Callback, Trainer
from voice import texts_of

from steerlet.callbacks.sampler import Sampler
from steerlet.datamodules.prose import ProseDataModule
from steerlet.lightning_modules.voice import VoiceModule
from steerlet.lm.replies import Reply

RANK = 16
BATCH_SIZE = 8


class Recorder(Callback):
    """When each of our steps ended, and what it learned."""

    def __init__(self) -> None:
        self.ends: list[float] = []
        self.batches: list[list[Reply]] = []

    def on_train_batch_end(self, trainer: Trainer, module: object, outputs: object, batch: dict, index: int) -> None:
        self.ends.append(time.perf_counter())
        self.batches.append([samples[0].reply for samples in batch["samples"]])


class TrlTimer(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.perf_counter())


def ours(args: argparse.Namespace, is_anchored: bool) -> Recorder:
    anchor = {} if is_anchored else {"keep_kl": None}
    module = VoiceModule(lm=args.lm, rank=RANK, precision=args.precision, **anchor)
    data = ProseDataModule(source=texts_of(args.source, "train"), batch_size=BATCH_SIZE)
    recorder = Recorder()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [Sampler(plain_steps=args.steps), recorder]
    Trainer(max_steps=args.steps, limit_val_batches=0, callbacks=callbacks, **quiet).fit(module, datamodule=data)
    return recorder


def theirs(args: argparse.Namespace, batches: list[list[Reply]], only_upper_layers: bool) -> list[float]:
    """Gradient checkpointing, which is TRL's default, is off: it would cost TRL another forward pass."""
    rows = []
    for context, ids in (reply for batch in batches for reply in batch):
        rows.append({"input_ids": context + ids, "completion_mask": [0] * len(context) + [1] * len(ids)})
    model = transformers.AutoModelForCausalLM.from_pretrained(args.lm, dtype=torch.float32)
    depth = model.config.num_hidden_layers
    layers = list(range(depth // 2, depth)) if only_upper_layers else None
    lora = peft.LoraConfig(r=RANK, target_modules=["o_proj", "down_proj"], layers_to_transform=layers)
    timer = TrlTimer()
    with TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=BATCH_SIZE,
            train_sampling_strategy="sequential",
            completion_only_loss=True,
            gradient_checkpointing=False,
            bf16=args.precision == "bf16",
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        dataset = datasets.Dataset.from_list(rows)
        trl.SFTTrainer(model, config, train_dataset=dataset, peft_config=lora, callbacks=[timer]).train()
    return timer.ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="A corpus of prose.")
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32")
    args = parser.parse_args()
    free = ours(args, is_anchored=False)
    ends = {
        "TRL": theirs(args, free.batches, only_upper_layers=False),
        "TRL, on our layers alone": theirs(args, free.batches, only_upper_layers=True),
        "Ours, with no anchor": free.ends,
        "Ours, anchored": ours(args, is_anchored=True).ends,
    }
    tokens = sum(len(reply.ids) for batch in free.batches[1:] for reply in batch)
    speeds = {name: tokens / (times[-1] - times[0]) for name, times in ends.items()}
    for name, speed in speeds.items():
        print(f"{name}: {speed:.0f} reply tokens a second, or {speed / speeds['TRL']:.2f} times TRL's")


if __name__ == "__main__":
    main()
