"""Work that the released commit can do too. As a program, it answers each line's size with seconds and peak MiB."""

import gc
import json
import random
import resource
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import steerlet
from steerlet.cli.main import run
from steerlet.data.words import read_words


def _generating(prompts: list[str], lm: str, device: str, **options: Any) -> Callable[[int], float]:
    """Work that writes so many tokens after each prompt, and gives its seconds."""
    loaded = steerlet.load_lm(lm, device=device)
    loaded.stops = []

    def generate(tokens: int) -> float:
        start = time.perf_counter()
        samples = steerlet.generate(prompts, lm=loaded, max_new_tokens=tokens, top_k=10, progress=False, **options)
        assert {len(sample.token_ids) for sample in samples} == {tokens}
        return time.perf_counter() - start

    return generate


def pplm(lm: str, device: str, folder: str, samples: int) -> Callable[[int], float]:
    """PPLM with a list of words. The release rounded the weights to fp16 unless a precision was named."""
    return _generating(["The issue focused on"], lm, device, words="weather", samples=samples, precision="fp32")


def plain(lm: str, device: str, folder: str, samples: int) -> Callable[[int], float]:
    return _generating([" the" * 120], lm, device, samples=samples)


def unequal(lm: str, device: str, folder: str, has_adapter: bool = False) -> Callable[[int], float]:
    """16 prompts of 8 to 23 tokens."""
    if has_adapter:
        import peft  # The other sides' memory is measured without it.
        import transformers

        config = peft.LoraConfig(r=16, target_modules="all-linear")
        model = transformers.AutoModelForCausalLM.from_pretrained(lm)
        lm = mkdtemp(dir=folder)
        peft.get_peft_model(model, config).save_pretrained(lm)
    return _generating([" the" * length for length in range(8, 24)], lm, device)


def energy_step(lm: str, device: str, folder: str, encoder: str) -> Callable[[int], float]:
    """`train.py` with its defaults, but for validation, the test and samples. The first step counts as a later one.

    Give an odd number of steps: negatives may be drawn for two at once.
    """
    from step_timer import StepTimer  # PPLM's memory is measured without Lightning.

    draws = random.Random(0)
    words = read_words("weather").words
    source = Path(folder, "texts.jsonl")
    with source.open("w") as file:
        for _ in range(100):
            print(json.dumps({"text": " ".join(draws.choices(words, k=400))}), file=file)
    flags = [f"--model.lm={lm}", f"--model.encoder={encoder}", f"--data.source={source}", "--wandb.mode=disabled"]
    flags += ["--trainer.limit_val_batches=0", "--trainer.limit_test_batches=0", "--samples.prompts=0"]
    flags += [f"--trainer.accelerator={device}", "--trainer.callbacks=[{class_path: step_timer.StepTimer}]"]

    def train(steps: int) -> float:
        gc.collect()  # The run before this one
        with TemporaryDirectory() as run_dir, redirect_stdout(sys.stderr):
            assert not run(["train", *flags, f"--trainer.max_steps={steps}", f"--run_dir={run_dir}"])
        return (StepTimer.ends[-1] - StepTimer.ends[0]) * steps / (steps - 1)

    return train


SIDES: dict[str, Callable[..., Callable[[int], float]]] = {
    "pplm": pplm,
    "plain": plain,
    "unequal": unequal,
    "energy_step": energy_step,
}


def main() -> None:
    _, name, keywords = sys.argv
    work = SIDES[name](**json.loads(keywords))
    for line in sys.stdin:
        seconds = work(int(line))
        print(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, flush=True)


if __name__ == "__main__":
    main()
