"""An energy whose negatives come from llama.cpp's server, beside one that samples in process.

The server is killed in mid-run, and started again. Both energies then rank held-out text against samples that were
drawn in process. As a null control, three judges try to tell those samples from the server's.
"""

import argparse
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from gguf_models import write_gguf
from lightning.pytorch import Callback, Trainer
from llama_server import serving
from transformers import AutoModelForCausalLM

import steerlet
from steerlet.data.prompts import read_prompts
from steerlet.evaluation.intervals import share
from steerlet.generation.contract import Batch
from steerlet.generation.loop import decode
from steerlet.generation.server_sampler import RemoteSampler
from steerlet.lm.frozen import FrozenLM
from steerlet.models.settings import Sampling

PREFIX, LENGTH = 24, 24
_FLAGS = ("--ctx-size", 2048, "--parallel", 16, "--cache-ram", 0)


class Killing(Callback):
    def __init__(self, step: int, kill: Any) -> None:
        self.step, self.kill = step, kill

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == self.step:
            self.kill()


def trained(args: argparse.Namespace, run_dir: Path, server: str | None = None, *callbacks: Callback) -> Any:
    started = time.perf_counter()
    run = steerlet.train(
        "energy",
        lm=args.lm,
        run_dir=run_dir,
        model={"encoder": args.encoder, "lr": 2e-4},
        data={"source": args.source, "prefix_tokens": PREFIX, "continuation_tokens": LENGTH, "test_examples": 0},
        negatives={"server": server},
        trainer={"max_steps": args.steps, "val_check_interval": args.steps, "callbacks": list(callbacks)},
        wandb={"mode": "disabled"},
        args=["--data.validation_examples=16", "--samples.prompts=0"],
    )
    print(f"{run_dir.name}: {run.results['step']} steps in {time.perf_counter() - started:.0f} s.", flush=True)
    return steerlet.load(run)


def report(name: str, wins: list[float]) -> None:
    row = share("rate", ((number, [win, 1]) for number, win in enumerate(wins)))
    print(
        f"{name}: {row['rate']:.1%} ({'–'.join(f'{x:.1%}' for x in row['rate_interval'])}) of {len(wins)}.", flush=True
    )


def wins(scores: Any) -> list[float]:
    return ((scores[:, 0] - scores[:, 1]).sign() / 2 + 0.5).tolist()


def surprisal(lm: FrozenLM, prefixes: list[list[int]], pairs: list[list[list[int]]]) -> Any:
    """A sampler that truncates gives likelier text, which this judge would see."""
    reading = lm.teacher_force([lm.tokens.context(ids) for ids in prefixes], tokens := torch.tensor(pairs))
    is_read = (is_end := tokens == lm.tokens.eos).cumsum(-1) - is_end.long() == 0
    return -(reading.log_probs * is_read).sum(-1)


def main(args: argparse.Namespace, root: Path) -> None:
    lm = steerlet.load_lm(args.lm)
    base = write_gguf(
        AutoModelForCausalLM.from_pretrained(args.lm).float(), lm.tokens.tokenizer, root / "base.gguf", "Q8_0"
    )
    texts = read_prompts(Path(args.source, "test.jsonl.gz"))
    windows = [ids for ids in lm.tokens.openings(texts, 100 + PREFIX + LENGTH) if len(ids) == 100 + PREFIX + LENGTH]
    prefixes, reals = [x[100:-LENGTH] for x in windows[: args.pairs]], [x[-LENGTH:] for x in windows[: args.pairs]]

    def batch(name: str) -> Batch:
        return Batch(lm, list(map(lm.tokens.context, prefixes)), [[(name, n)] for n in range(len(prefixes))], LENGTH)

    with serving(base, *_FLAGS) as first, ExitStack() as later, ThreadPoolExecutor(1) as aside:

        def restart() -> None:
            time.sleep(5)
            later.enter_context(serving(base, *_FLAGS, port=int(first.url.rpartition(":")[2])))

        killing = Killing(args.steps // 2, lambda: (first.process.kill(), aside.submit(restart)))
        energies = {"server": trained(args, root / "server", first.url, killing)}
        remote = RemoteSampler(first.url, lm).decode(batch("server"), Sampling())
    energies["in process"] = trained(args, root / "in process")
    local = decode(batch("local"), Sampling()).tolist()
    null = [[*here, *there] for here, there in zip(local, remote, strict=True)]
    for name, energy in energies.items():
        pairs = [[real, *sampled] for real, sampled in zip(reals, local, strict=True)]
        report(f"{name}: real text over a sample", wins(energy.weigh(lm.tokens, prefixes, pairs)))
        report(f"{name}: a sample from here over the server's", wins(energy.weigh(lm.tokens, prefixes, null)))
    report("surprisal: a sample from here over the server's", wins(surprisal(lm, prefixes, null)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="A folder with train, validation and test.jsonl.gz.")
    parser.add_argument("--lm", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--pairs", type=int, default=400)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
