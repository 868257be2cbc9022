"""Peak memory, with models that are built from configs. Each figure is from a new process. It needs Linux.

loading: the host's, while an LM of 1B that is stored in bf16 is loaded for bf16, and then writes a few tokens.
energy_8b: a GPU's, over a few steps of that recipe on one rank, beside the estimate of `steerlet doctor`.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import stand_ins
import torch

import steerlet


def _apart(work: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def _host(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def _loading(name: str, device: str) -> str:
    import transformers.models.llama.modeling_llama  # noqa: F401

    load_lm, generate = steerlet.load_lm, steerlet.generate
    torch.zeros(1, device=device)
    before, size = _host("VmRSS"), sum(file.stat().st_size for file in Path(name).glob("*.safetensors"))
    lm = load_lm(name, device=device, precision="bf16")
    loaded = _host("VmHWM") - before
    generate("the", lm=lm, max_new_tokens=4)
    written = _host("VmHWM") - before
    return (
        f"loading on {device}: the checkpoint is {size / 1e9:.2f} GB. Over the imports, the host's peak is "
        f"{loaded / size:.2f}× that once it is loaded, and {written / size:.2f}× once it has written."
    )


def loading(root: Path, device: str) -> str:
    return _apart(_loading, _apart(stand_ins.build, "llama_1b", root, torch.bfloat16, device), device)


def _training(flags: list[str], run_dir: Path) -> str:
    from steerlet.cli.doctor.memory import Estimate
    from steerlet.cli.main import run
    from steerlet.training.settings import parse_settings

    estimate = Estimate(parse_settings(flags, "train", None).values, torch.device("cuda"), ranks=8).parts()
    if run(["train", *flags, f"--run_dir={run_dir}"]):
        raise RuntimeError("the training failed")
    with (run_dir / "metrics.csv").open() as file:
        rates = sorted(float(row[name]) for row in csv.DictReader(file) if row[name := "train/tokens_per_second"])
    peaks = [f"{peak / 1e9:.1f} GB" for peak in (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())]
    return (
        f"energy_8b on {torch.cuda.get_device_name()}: {peaks[0]} allocated and {peaks[1]} reserved, against an "
        f"estimate of {sum(estimate.values()) / 1e9:.1f} GB. The median step trains on {rates[len(rates) // 2]:,.0f} "
        f"continuation tokens a second. The host's peak is {_host('VmHWM') / 1e9:.1f} GB, with mapped files."
    )


def energy_8b(root: Path, device: str) -> str:
    rng = random.Random(0)
    for split, count in {"train": 400, "validation": 24, "test": 24}.items():
        rows = ({"text": " ".join(f"w{rng.randrange(40000)}" for _ in range(160))} for _ in range(count))
        (root / "corpus").mkdir(exist_ok=True)
        (root / "corpus" / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    given = {"data.source": root / "corpus", "trainer.devices": 1, "trainer.max_steps": 7, "wandb.mode": "disabled"}
    given.update({"trainer.log_every_n_steps": 1, "samples.prompts": 0})
    for setting, name in {"model.lm": "qwen3_8b", "model.encoder": "roberta_large"}.items():
        given[setting] = stand_ins.build(name, root, torch.bfloat16, device)
    torch.cuda.empty_cache()
    return _apart(_training, ["--config=energy_8b", *(f"--{k}={v}" for k, v in given.items())], root / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("loading", "energy_8b"))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.what == "energy_8b" and args.device != "cuda":
        parser.error("energy_8b needs a GPU")
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(STEERLET_CACHE=f"{root}/cache", HF_HUB_DISABLE_PROGRESS_BARS="1")
        print({"loading": loading, "energy_8b": energy_8b}[args.what](Path(root), args.device))


if __name__ == "__main__":
    main()
