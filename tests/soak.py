"""Kill a two-rank run at random moments, and check that it ends as an unbroken run does.

    python tests/soak.py [--kills 30] [--seed 0]

It takes too long for the test suite. A third of the kills are aimed at a checkpoint that is being written.
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import tiny
from jobs import Job, assert_same_run, checkpoint, curve, survivors

STEPS_FOR_EACH_KILL = 12


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(STEERLET_CACHE=folder, HF_HUB_OFFLINE="1", WANDB_MODE="disabled")
        soak(Path(folder), args.kills, random.Random(args.seed))


def soak(root, kills, rng):
    for number, count in enumerate([5, 40, 150]):
        tiny.write_jsonl(root / "data" / f"{number}.jsonl", tiny.documents(count, seed=number))
    settings = {
        **tiny.train_settings(tiny.build_models(root / "models"), root / "data"),
        **{"data.streaming": True, "data.shuffle_documents": 20, "data.num_workers": 1, "data.reuse": 2},
        **{"trainer.devices": 2, "trainer.accumulate_grad_batches": 2, "trainer.val_check_interval": 14},
        **{"trainer.max_steps": STEPS_FOR_EACH_KILL * kills, "checkpoint.every_n_steps": 3, "model.lr": 1e-4},
    }

    def start(name):
        return Job(["--config=ddp", *tiny.flags(settings), f"--run_dir={name}"], root / "log")

    def steps_logged():
        return len(curve(root / "broken"))

    def being_written():
        return list((root / "broken/checkpoints").glob(".*.partial"))

    done = Counter()
    for number in range(1, kills + 1):
        kind = rng.choice(
            [
                "SIGKILL in a checkpoint write",
                rng.choice(["SIGKILL", "SIGKILL", "SIGTERM", "SIGINT", "SIGUSR1"]),
                "SIGKILL",
            ]
        )
        signum, metrics = getattr(signal, kind.split()[0]), root / "broken/metrics.csv"
        since = time.time()
        with start("broken") as job:
            job.wait_until(lambda since=since, metrics=metrics: is_newer([metrics], since))
            # Past a random step, since the time that a start takes varies more than the time of many steps.
            goal = steps_logged() + rng.randint(1, STEPS_FOR_EACH_KILL - 3)
            job.wait_until(lambda goal=goal: steps_logged() >= goal)
            family = job.family()
            time.sleep(rng.uniform(0, 0.05))
            if "write" in kind:
                job.wait_until(lambda since=since: is_newer(being_written(), since), pause=0.0005)
            job.signal_group(signum)
            job.expect(-signum if signum == signal.SIGKILL else 128 + signum)
            assert not survivors(family)
        if "write" in kind and not is_newer(being_written(), since):
            kind = "SIGKILL just after a checkpoint write"
        done[kind] += 1
        last = root / "broken/checkpoints/last.ckpt"
        step = checkpoint(root / "broken")["global_step"] if last.exists() else None
        print(f"{number}: {kind}; last.ckpt is at step {step}", flush=True)

    for name in ("broken", "unbroken"):
        with start(name) as job:
            job.expect(0)
    assert_same_run(root / "unbroken", root / "broken")
    print(f"{kills} recoveries, with identical weights, curves and exports: {dict(done)}")


def is_newer(paths, moment):
    try:
        return any(path.stat().st_mtime > moment for path in paths)
    except FileNotFoundError:
        return False


if __name__ == "__main__":
    main()
