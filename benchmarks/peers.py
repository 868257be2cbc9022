"""Baselines that are other programs: llama.cpp, which conda-forge has, and the released commit of steerlet."""

import json
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from against import ROOT, installed
from gguf_models import write_gguf
from sides import Bench, Timing, Work

RELEASED = "83b9a8463821c91c57fd0d7144b840674b930645"
_PROGRAM = "llama-batched-bench"


def lacks_llama_cpp(bench: Bench) -> str | None:
    if bench.device != "cpu":
        return "llama.cpp is a peer only on a CPU"
    return None if shutil.which(_PROGRAM) and find_spec("gguf") else f"it needs {_PROGRAM} and the gguf package"


def llama_cpp(bench: Bench, kinds: tuple[str, ...], samples: int) -> Work:
    """The quickest of `kinds`, by its own clock. It shares the prompt of 120 tokens, and spends nothing on drawing."""
    paths = [bench.folder / f"{kind}.gguf" for kind in kinds]
    for kind, path in zip(kinds, paths, strict=True):
        write_gguf(bench.stock(), None, path, kind)

    def seconds(path: Path, tokens: int) -> float:
        flags = f"-t {torch.get_num_threads()} -c 4096 -npp 120 -ntg {tokens} -npl {samples} -pps -kvu"
        command = [_PROGRAM, "-m", str(path), *flags.split(), "--output-format", "jsonl"]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        return json.loads(next(line for line in lines if line.startswith("{")))["t"]

    return lambda tokens: Timing(min(seconds(path, tokens) for path in paths), None)


def lacks_release(bench: Bench) -> str | None:
    if bench.device != "cpu":
        return "it is timed only on a CPU"
    has_it = shutil.which("git") and not subprocess.run(["git", "cat-file", "-e", RELEASED], cwd=ROOT).returncode
    return None if has_it else "it needs a clone with the released commit"


def at_commit(bench: Bench, commit: str | None, work: str, **arguments: Any) -> Work:
    """One of `portable_sides`, in a process that ends with this one."""
    given = json.dumps({"lm": bench.name, "device": bench.device, "folder": str(bench.folder), **arguments})
    side = subprocess.Popen(
        [sys.executable, str(ROOT / "benchmarks/portable_sides.py"), work, given],
        env=installed(commit, bench.folder / (commit or "now")),
        **{"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1},
    )

    def timed(size: int) -> Timing:
        side.stdin.write(f"{size}\n")
        return Timing(*map(float, side.stdout.readline().split()))

    return timed
