"""Time our side of `speed.py`'s workloads at another commit and in the working tree, in turns, on a CPU."""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parent.parent
_WORKLOADS = ("negatives_distilgpt2", "generate_distilgpt2", "generate_smol", "pplm_words", "pplm_head")
# Each tree runs its own benchmark code, and answers each line with the seconds of one run.
_SIDE = """import pathlib, sys, time, sides, speed, stand_ins
workload = speed.WORKLOADS[sys.argv[1]]
work = workload.ours(sides.Bench(stand_ins.NAMES[workload.model], "cpu", pathlib.Path(sys.argv[2])))
work(2)
print("ready", flush=True)
for _ in sys.stdin:
    start = time.perf_counter()
    work(workload.size)
    print(time.perf_counter() - start, flush=True)
"""


def installed(commit: str | None, site: Path) -> dict[str, str]:
    """The environment in which Python imports that commit, or with None the working tree."""
    tree = site / "tree" if commit else ROOT
    if commit:
        with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit], cwd=ROOT))) as tar:
            tar.extractall(tree, filter="data")
    shutil.copytree(tree / "src/steerlet", site / "steerlet")
    for name in ("callbacks", "configs", "datamodules", "lightning_modules"):
        shutil.copytree(tree / name, site / "steerlet" / name)
    return {**os.environ, "PYTHONPATH": os.pathsep.join([str(site), str(tree / "benchmarks")])}


def _seconds(side: subprocess.Popen[str]) -> float:
    """Have a side do its work once."""
    side.stdin.write("\n")
    return float(side.stdout.readline())


def _ratios(name: str, environments: list[dict[str, str]], folder: str, repeats: int) -> list[float]:
    """The working tree's time over the commit's, for each pair of runs, from the least to the most."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = [sys.executable, "-c", _SIDE, name, folder]
    ratios = []
    with ExitStack() as stack:
        now = stack.enter_context(subprocess.Popen(command, env=environments[0], **pipes))
        then = stack.enter_context(subprocess.Popen(command, env=environments[1], **pipes))
        for side in (now, then):
            side.stdout.readline()  # It is ready.
        for pair in range(repeats):
            order = (then, now) if pair % 2 else (now, then)  # So that neither always meets a warm machine
            seconds = {side: _seconds(side) for side in order}
            ratios.append(seconds[now] / seconds[then])
    return sorted(ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("workloads", nargs="*", default=_WORKLOADS)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        environments = [installed(None, Path(root, "now")), installed(args.commit, Path(root, "then"))]
        for name in args.workloads:
            ratios = _ratios(name, environments, root, args.repeats)
            print(f"{name}: {statistics.median(ratios):.3f}× its time ({ratios[0]:.2f}–{ratios[-1]:.2f})", flush=True)


if __name__ == "__main__":
    main()
