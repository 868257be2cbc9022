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
from sides import PROMPT_TOKENS, Bench, Timing, Work

RELEASED = "83b9a8463821c91c57fd0d7144b840674b930645"
_PROGRAM = "llama-batched-bench"


def lacks_llama_cpp(bench: Bench) -> str | None:
    """Why llama.cpp cannot be timed here, if it cannot."""
    if bench.device != "cpu":
        return "llama.cpp is a peer only on a CPU"
    if not (shutil.which(_PROGRAM) and find_spec("gguf")):
        return f"it needs {_PROGRAM} and the gguf package"
    return None


def llama_cpp(bench: Bench, kinds: tuple[str, ...], samples: int) -> Work:
    """The quickest of these kinds of GGUF, by its own clock. It shares the prompt, and spends nothing on drawing."""
    paths = [write_gguf(bench.stock(), None, bench.folder / f"{kind}.gguf", kind) for kind in kinds]

    def seconds(path: Path, tokens: int) -> float:
        flags = f"-t {torch.get_num_threads()} -c 4096 -npp {PROMPT_TOKENS} -ntg {tokens} -npl {samples} -pps -kvu"
        command = [_PROGRAM, "-m", str(path), *flags.split(), "--output-format", "jsonl"]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
        row = next(line for line in lines if line.startswith("{"))
        return json.loads(row)["t"]

    def timed(tokens: int) -> Timing:
        return Timing(min(seconds(path, tokens) for path in paths), None)

    return timed


def lacks_release(bench: Bench) -> str | None:
    """Why the released commit cannot be timed here, if it cannot."""
    if bench.device != "cpu":
        return "it is timed only on a CPU"
    if not shutil.which("git") or subprocess.run(["git", "cat-file", "-e", RELEASED], cwd=ROOT).returncode:
        return "it needs a clone with the released commit"
    return None


def at_commit(bench: Bench, commit: str | None, work: str, **arguments: Any) -> Work:
    """One of `portable_sides`, at a commit or with None in the working tree. Its process ends with this one."""
    keywords = json.dumps({"lm": bench.name, "device": bench.device, "folder": str(bench.folder), **arguments})
    side = subprocess.Popen(
        [sys.executable, str(ROOT / "benchmarks/portable_sides.py"), work, keywords],
        env=installed(commit, bench.folder / (commit or "now")),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        bufsize=1,
    )

    def timed(size: int) -> Timing:
        side.stdin.write(f"{size}\n")
        seconds, mib = side.stdout.readline().split()
        return Timing(float(seconds), float(mib))

    return timed
