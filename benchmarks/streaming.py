"""Stream a corpus of 200 MB and one of 2 GB, and compare memory and the time to the first step.

The corpora repeat and vary the documents of SOURCE, in shards of 64 MB. For each, `train.py` runs the default
recipe for a few steps: from the start, from its checkpoint, and from that checkpoint moved to the epoch's last block.
Training through a whole corpus would take weeks on a CPU, so that block is found by a pass of the DataModule alone. In
that pass a stand-in for the tokenizer spares a quarter of an hour; the blocks' edges do not depend on it.
"""

import argparse
import json
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

from steerlet.data.corpus import Corpus
from steerlet.data.documents import Tally
from steerlet.data.settings import ReadSettings

TRAIN = Path(__file__).parent.parent / "train.py"
SHARD_BYTES = 64_000_000


def write_corpus(texts: list[str], folder: Path, size: int) -> None:
    folder.mkdir()
    rng = random.Random(0)
    for start in range(0, size, SHARD_BYTES):
        with (folder / f"{start // SHARD_BYTES:03}.jsonl").open("wb") as shard:
            while True:
                paragraphs = rng.choice(texts).split("\n\n")
                rng.shuffle(paragraphs)
                line = json.dumps({"text": "\n\n".join(paragraphs)}).encode() + b"\n"
                if shard.tell() + len(line) > min(SHARD_BYTES, size - start):
                    break
                shard.write(line)


class EveryFourthByte:
    eos, fingerprint = 0, "every fourth byte"

    def encode(self, texts: list[str]) -> list[list[int]]:
        return [list(text.encode()[::4]) for text in texts]


def whole_pass(source: Path) -> tuple[dict[str, Any], float]:
    """The place of the first epoch's last block, and the peak memory of getting there."""
    from steerlet.datamodules.windows import WindowDataModule

    data: Any = WindowDataModule(source=str(source), streaming=True)
    data.prepare(EveryFourthByte())
    *_, last = takewhile(lambda place: place.epoch == 0, (block.place for block in data._blocks(None)))
    return asdict(last), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def move_checkpoint(path: Path, place: dict[str, Any]) -> None:
    import torch

    checkpoint = torch.load(path, weights_only=True)
    checkpoint["WindowDataModule"] = {"place": place, "offset": 0}
    torch.save(checkpoint, path)


def apart(function: Any, *args: Any) -> Any:
    """In a new process. A child's peak memory starts at its parent's, so this one must stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def start(source: Path, run_dir: Path) -> str:
    """Run until a step is logged, then stop after the next one."""

    def logged() -> int:
        return (run_dir / "metrics.csv").read_text().count("\n") if (run_dir / "metrics.csv").exists() else 0

    before, began = max(logged(), 1), time.monotonic()
    process = subprocess.Popen(
        [sys.executable, TRAIN, f"--data.source={source}", f"--run_dir={run_dir}"], stderr=subprocess.PIPE
    )
    while logged() <= before:
        assert process.poll() is None, process.communicate()[1].decode()
        time.sleep(0.05)
    seconds = time.monotonic() - began
    time.sleep(1)
    process.send_signal(signal.SIGTERM)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 128 + signal.SIGTERM
    return f"first step done after {seconds:4.1f} s, peak memory {usage.ru_maxrss / 1024:,.0f} MiB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    corpus = Corpus(parser.parse_args().source, ReadSettings())
    texts = [document.text for document in corpus.documents(corpus.splits["train"], Tally())]
    for megabytes in (200, 2000):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(STEERLET_CACHE=f"{folder}/cache", WANDB_MODE="offline")
            source, run_dir = Path(folder, "corpus"), Path(folder, "run")
            write_corpus(texts, source, megabytes * 10**6)
            print(f"{megabytes:5} MB  new run       {start(source, run_dir)}", flush=True)
            print(f"{megabytes:5} MB  early resume  {start(source, run_dir)}", flush=True)
            place, peak = apart(whole_pass, source)
            print(f"{megabytes:5} MB  whole pass    peak memory {peak:,.0f} MiB", flush=True)
            apart(move_checkpoint, run_dir / "checkpoints/last.ckpt", place)
            print(f"{megabytes:5} MB  late resume   {start(source, run_dir)}", flush=True)


if __name__ == "__main__":
    main()
