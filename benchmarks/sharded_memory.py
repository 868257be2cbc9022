"""Each rank's peak memory under DDP and FSDP, on CPU ranks, beside the forecast of `steerlet doctor`. It needs Linux.

The LM is random, and has about 100 million parameters. The peak is over the training steps, less what the imports take.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import stand_ins
import torch
from lightning.pytorch import Callback, Trainer

from steerlet.cli.doctor.memory import Estimate
from steerlet.cli.main import run
from steerlet.training.settings import parse_settings

CASES = (("ddp", 2), ("fsdp", 1), ("fsdp", 2), ("fsdp", 4))


def _bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


class Peak(Callback):
    def on_train_start(self, *_: Any) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # It resets this process's high-water mark.

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        peak = _bytes("VmHWM") - int(os.environ["IMPORTS"])
        Path(trainer.default_root_dir, f"{trainer.global_rank}.peak").write_text(str(peak))


def main(root: Path) -> None:
    lm = stand_ins.build("smol", root, vocab_size=4096)
    rows = ({"text": " ".join(f"w{(row * 31 + x) % 4000}" for x in range(32))} for row in range(200))
    (root / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    # With this threshold, the allocator gives each large tensor back when it is freed.
    env = {"OMP_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536", "STEERLET_CACHE": str(root / "cache")}
    for strategy, ranks in CASES:
        given = {"model.lm": lm, "data.source": root / "corpus.jsonl", "data.max_tokens": 32, "wandb.mode": "disabled"}
        given.update({"trainer.devices": ranks, "trainer.accelerator": "cpu", "trainer.max_steps": 2})
        given.update({"run_dir": (folder := root / f"{strategy}-{ranks}"), "data.test_examples": 0})
        flags = [
            "--config=language_model",
            "--config=smoke",
            f"--config={strategy}",
            *(f"--{k}={v}" for k, v in given.items()),
        ]
        command = [sys.executable, __file__, *flags, "--trainer.callbacks=[{class_path: sharded_memory.Peak}]"]
        subprocess.run(command, env={**os.environ, **env}, check=True, stdout=subprocess.DEVNULL)
        forecast = sum(Estimate(parse_settings(flags, "", "").values, torch.device("cpu"), ranks).parts().values())
        peak = max(int(path.read_text()) for path in folder.glob("*.peak"))
        print(f"{strategy} on {ranks}: {peak / 1e9:.2f} GB, against a forecast of {forecast / 1e9:.2f} GB.", flush=True)


if __name__ == "__main__" and sys.argv[1:]:
    os.environ["IMPORTS"] = str(_bytes("VmRSS"))
    sys.exit(run(["train", *sys.argv[1:]]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
