"""All that should be run on a GPU, with no network: `steerlet doctor`, the CUDA tests and the main benchmarks."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

_WORKLOADS = ("negatives_distilgpt2", "generate_smol", "pplm_words", "pplm_head", "value_64", "light_step")
_WORKLOADS += ("llama_1b_1", "llama_1b_64", "qwen3_8b_1", "qwen3_8b_64")
_WORKERS = min(os.cpu_count() or 1, 6)
STAGES = {
    "doctor": ["-m", "steerlet", "doctor", "--config=ddp", "--trainer.precision=bf16-mixed"],
    "tests": ["-m", "pytest", "-q", "-m", "cuda", "-n", str(_WORKERS), "--tb=short", "--show-capture=no"],
    "benchmarks": ["benchmarks/speed.py", *_WORKLOADS, "--from_config", "--device=cuda"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"By default all of: {', '.join(STAGES)}.")
    chosen = parser.parse_args().stages or list(STAGES)
    if not set(chosen) <= set(STAGES):
        parser.error(f"the stages are {', '.join(STAGES)}")
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU, so the tests would all be skipped")
    offline = {**os.environ, "HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    outcomes = []
    for name in chosen:
        start = time.monotonic()
        code = subprocess.call([sys.executable, *STAGES[name]], cwd=Path(__file__).parent.parent, env=offline)
        outcomes.append((code, f"{name}: {'FAILED' if code else 'passed'} in {time.monotonic() - start:.0f} s"))
    print("\n".join(line for _, line in outcomes))
    sys.exit(any(code for code, _ in outcomes))


if __name__ == "__main__":
    main()
