"""Large corpora, made of SOURCE's documents, with a tiny LM where one is needed.

spread: where the first training documents of a sorted corpus of 2 GB come from.
ranks: a rank's time for a step's data, alone and as one of many.
features: two real ranks against one, with a core each, and the work that a kill repeats.
scale: each recipe's time to its first step and its peak memory, on a stream of 100,000 and of 1,000,000 documents.
encoder: its step time on a stream, at the start and after 50,000 documents.
"""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from steerlet.data.corpus import Corpus
from steerlet.data.documents import SkipCounter
from steerlet.data.settings import ReadSettings

TOKENIZER = "distilbert/distilgpt2"
RECIPES = ("energy", "attribute", "language_model", "residual_lm", "bridge_encoder", "bridge_decoder", "value")


def write_rows(path: Path, rows: Iterator[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def numbered(texts: list[str], count: int) -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    return ({"text": f"{number} {rng.choice(texts)}", "label": 2 * number // count} for number in range(count))


def batches(data: Any) -> Iterator[Any]:
    data.is_endless = True
    return iter(data.train_dataloader())


def windows(source: Path) -> Any:
    from steerlet.datamodules.windows import WindowDataModule
    from steerlet.tokenization.tokens import Tokens

    data = WindowDataModule(source=source, streaming=True)
    data.prepare(Tokens.load(TOKENIZER))
    return data


def spread(texts: list[str], home: Path) -> None:
    import pyarrow.parquet

    count = round(2e9 / statistics.mean(map(len, texts)))
    write_rows(home / "all.jsonl", numbered(texts, count))
    (home / "shards").mkdir()
    rows = numbered(texts, count)
    for number in range(8):
        pyarrow.parquet.write_table(
            pyarrow.Table.from_pylist(list(islice(rows, -(-count // 8)))), home / f"shards/{number}.parquet"
        )
    for source in (home / "all.jsonl", home / "shards"):
        began, data = time.perf_counter(), windows(source)
        blocks = replace(data._blocks, cut=lambda documents, _: ({"text": one.text} for one in documents))(None)
        numbers = islice((int(x["text"].partition(" ")[0]) for block in blocks for x in block.examples), 2000)
        shares = Counter(number * 10 // count for number in numbers)
        print(f"{source.name}: by tenth {[shares[n] for n in range(10)]}, in {time.perf_counter() - began:.0f} s")


def ranks(texts: list[str], home: Path) -> None:
    data = windows(write_rows(home / "all.jsonl", numbered(texts, 50_000)))

    def step(count: int, steps: int = 500) -> float:
        own = type(data)(source=home / "all.jsonl", streaming=True)
        own._ranks = lambda: (count - 1, count)
        own.prepare(data.tokens)
        began = time.perf_counter()
        for _ in islice(batches(own), steps):
            pass
        return (time.perf_counter() - began) / steps * 1000

    rounds = [[step(count) for count in (1, 16, 64)] for _ in range(3)]
    print(f"One rank: {statistics.median(one for one, *_ in rounds):.1f} ms a step.")
    for place, count in ((1, 16), (2, 64)):
        print(f"Each of {count}: {statistics.median(own[place] / own[0] for own in rounds):.2f} times that.")


def started(flags: list[Any], **env: str) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "steerlet", "train", *map(str, flags)]
    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(
        command, env={**os.environ, "WANDB_MODE": "disabled", **env}, start_new_session=True, **quiet
    )


def features(texts: list[str], home: Path) -> None:
    source = write_rows(home / "all.jsonl", numbered([text[:40] for text in texts], 3072))

    def built(cache: Path) -> list[float]:
        return sorted(path.stat().st_mtime for path in cache.glob("features-*/features.arrow"))

    def start(name: str, count: int) -> subprocess.Popen[bytes]:
        flags = ["--config=attribute", "--config=ddp", f"--trainer.devices={count}", "--trainer.max_steps=50"]
        flags += [f"--data.source={source}", f"--run_dir={home / name / 'run'}"]
        return started(flags, STEERLET_CACHE=str(home / name), OMP_NUM_THREADS="1")

    rates = []
    with start("killed", 1) as job:
        while len(built(home / "killed")) < 12:
            time.sleep(0.05)
        time.sleep(0.9 * (built(home / "killed")[-1] - built(home / "killed")[-2]))
        os.killpg(job.pid, signal.SIGKILL)
    before = built(home / "killed")
    for name, count in (("killed", 1), ("two", 2)):
        assert start(name, count).wait() == 0
        times = built(home / name)[len(before) if name == "killed" else 0 :]
        rates.append((len(times) - count) / (times[-1] - times[count - 1]))
    after = built(home / "killed")
    print(f"Two ranks build {rates[1] / rates[0]:.2f} times as fast as one.")
    print(
        f"The kill kept {len(set(before) & set(after))} of {len(before)} pieces, and lost part of one of {len(after)}."
    )


def tiny_settings(home: Path, source: Path, recipe: str) -> list[str]:
    if not (lm := home / "lm").exists():
        script = (
            "import sys, transformers as t; "
            "t.GPT2LMHeadModel(t.GPT2Config(n_embd=32, n_layer=2, n_head=2)).save_pretrained(sys.argv[1]); "
            "t.AutoTokenizer.from_pretrained(sys.argv[2]).save_pretrained(sys.argv[1])"
        )  # In another process: a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, "-c", script, lm, TOKENIZER], check=True, capture_output=True)
    own = {
        "energy": ["--model.network=light", "--data.prefix_tokens=24"],
        "bridge_decoder": [f"--model.encoder={home / 'encoder'}"],
        "value": ["--model.reward=money"],
    }
    shared = ["--config=full", f"--model.lm={lm}", f"--data.source={source}", "--data.streaming=true"]
    return [f"--config={recipe}", *shared, *own.get(recipe, []), "--trainer.log_every_n_steps=1"]


def logged(run: Path) -> int:
    return (run / "metrics.csv").read_text().count("\n") - 1 if (run / "metrics.csv").exists() else 0


def wait_for(job: subprocess.Popen[bytes], run: Path, steps: int) -> float:
    while logged(run) < steps:
        assert job.poll() is None, job.args
        time.sleep(0.05)
    return time.perf_counter()


def scale(texts: list[str], home: Path) -> None:
    sources = [write_rows(home / f"{n}.jsonl", numbered([x[:600] for x in texts], n)) for n in (100_000, 1_000_000)]
    brief = ["--config=smoke", f"--run_dir={home / 'encoder'}"]
    assert started([*tiny_settings(home, sources[0], "bridge_encoder"), *brief]).wait() == 0
    for recipe in RECIPES:
        told = []
        for source in sources:
            run, began = home / f"{recipe}-{source.stem}", time.perf_counter()
            job = started([*tiny_settings(home, source, recipe), f"--run_dir={run}"], STEERLET_CACHE=f"{run}-cache")
            seconds = wait_for(job, run, 1) - began
            wait_for(job, run, 3)
            job.kill()
            told.append(f"{seconds:.0f} s and {os.wait4(job.pid, 0)[2].ru_maxrss / 1024:,.0f} MiB")
        print(f"{recipe}: {', then '.join(told)}", flush=True)


def encoder(texts: list[str], home: Path) -> None:
    """Each document is three sentences, and so one triplet."""
    rows = ({"sentences": row["text"].split(None, 3)[:3]} for row in numbered(texts, 100_000))
    source, run = write_rows(home / "all.jsonl", rows), home / "run"
    with started([*tiny_settings(home, source, "bridge_encoder"), f"--run_dir={run}"]) as job:
        times = [wait_for(job, run, step) for step in (4, 44, 392, 432)]
        job.kill()
    print(f"After 50,000 documents, a step takes {(times[3] - times[2]) / (times[1] - times[0]):.2f} times as long.")


def main() -> None:
    measures = {one.__name__: one for one in (spread, ranks, features, scale, encoder)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("measures", nargs="+", choices=measures)
    args = parser.parse_args()
    corpus = Corpus(args.source, ReadSettings())
    texts = [document.text for document in corpus.documents(corpus.splits["train"], SkipCounter())]
    for name in args.measures:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["STEERLET_CACHE"] = f"{folder}/cache"
            measures[name](texts, Path(folder))


if __name__ == "__main__":
    main()
