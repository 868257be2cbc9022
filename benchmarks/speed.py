"""Time each workload beside its baseline: the ratio, peak memory, and how near we come to the machine's limit.

Each side runs in a process of its own, so that its peak memory is its own. The two take turns, so that a machine whose
speed drifts treats them alike, and figures are medians over the pairs. Prefills count; loading and a first, short call
do not. A GPU runs both sides in bf16, and its memory is what torch allocated there.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import peers
import portable_sides
import sides
import stand_ins
import torch
import training_sides
from limits import Flops, bandwidth, seconds_of
from sides import Bench, Timing, Work

from steerlet import Pplm


@dataclass(frozen=True)
class Workload:
    """`size` is what the sides' work is given. With `is_cost` the ratio is ours over theirs, and less is better.

    `lacks` says why it cannot be run. Where our side is another process, `counted` does its work in this one.
    """

    model: str
    size: int
    ours: Callable[[Bench], Work]
    baseline: Callable[[Bench], Work]
    is_cost: bool = False
    lacks: Callable[[Bench], str | None] | None = None
    counted: Callable[[Bench], Work] | None = None


def _sampling(model: str) -> dict[str, Workload]:
    stock, many = partial(sides.stock, length=120), partial(sides.generate, length=120, samples=64)
    return {
        f"negatives_{model}": Workload(model, 40, sides.negatives, partial(stock, prefixes=4, samples=16, top_k=0)),
        f"generate_{model}": Workload(model, 40, many, partial(stock, prefixes=1, samples=64, top_k=10)),
    }


def _against_plain(model: str, side: Callable[..., Work], samples: int) -> Workload:
    plain = partial(sides.generate, length=120, samples=samples)
    return Workload(model, 40, partial(side, samples=samples), plain, True)


def _pair(side: Callable[..., Work], name: str, ours: object, baseline: object) -> tuple[Any, Any]:
    return partial(side, **{name: ours}), partial(side, **{name: baseline})


def _smol(bench: Bench, precision: Any, samples: int) -> Work:
    return sides.generate(replace(bench, precision=precision), length=120, samples=samples)


def _against_llama_cpp(precision: str, kinds: tuple[str, ...], samples: int) -> Workload:
    ours = partial(_smol, precision=precision, samples=samples)
    theirs = partial(peers.llama_cpp, kinds=kinds, samples=samples)
    return Workload("smol", 40, ours, theirs, samples == 1, peers.lacks_llama_cpp)


def _int8(samples: int) -> Workload:
    both = _pair(partial(_smol, samples=samples), "precision", "int8", "fp32")
    return Workload("smol", 40, *both, True, lambda bench: None if bench.device == "cpu" else "int8 is for a CPU")


def _on_a_gpu(model: str, samples: int) -> Workload:
    ours = partial(sides.generate, length=1024, samples=samples, top_k=50)
    theirs = partial(sides.stock, prefixes=1, length=1024, samples=samples, top_k=50)
    return Workload(model, 128, ours, theirs, lacks=lambda bench: "it is for a GPU" if bench.device == "cpu" else None)


def _portable(bench: Bench, work: str, **arguments: Any) -> Work:
    return getattr(portable_sides, work)(bench.name, bench.device, str(bench.folder), **arguments)


def _against_release(model: str, size: int, **arguments: Any) -> Workload:
    both = _pair(partial(peers.at_commit, **arguments), "commit", None, peers.RELEASED)
    return Workload(
        model, size, *both, arguments["work"] != "unequal", peers.lacks_release, partial(_portable, **arguments)
    )


_LOG = "messages.txt"  # What the sides print, which is shown only if one fails
_WORDS = partial(sides.generate, length=5, words="weather", samples=10)
_UNSTEERED = partial(sides.stock, prefixes=1, length=5, samples=10, top_k=10)
TARGETS = {
    "one_fp32": _against_llama_cpp("fp32", ("F32",), 1),
    "one_int8": _against_llama_cpp("int8", ("Q8_0",), 1),
    "many_fp32": _against_llama_cpp("fp32", ("F32", "Q8_0"), 64),
    **{f"int8_{samples}": _int8(samples) for samples in (1, 64)},
    "negatives_distilgpt2": _sampling("distilgpt2")["negatives_distilgpt2"],
    "energy_steps": _against_release("distilgpt2", 5, work="energy_step", encoder="distilbert/distilroberta-base"),
    **{f"pplm_{samples}": _against_release("gpt2", 50, work="pplm", samples=samples) for samples in (1, 10)},
    **{f"{x}_{n}": _against_release(x, 40, work="plain", samples=n) for x in ("smol", "distilgpt2") for n in (1, 64)},
    "unequal_gemma2": _against_release("gemma2", 20, work="unequal"),
    "unequal_lora": _against_release("smol", 20, work="unequal", has_adapter=True),
}
WORKLOADS = {
    **TARGETS,
    **{f"{model}_{samples}": _on_a_gpu(model, samples) for model in ("llama_1b", "qwen3_8b") for samples in (1, 64)},
    **_sampling("distilgpt2"),
    **_sampling("smol"),
    "pplm_words": Workload("gpt2", 50, _WORDS, _UNSTEERED, True),
    "pplm_head": Workload("gpt2", 50, sides.with_head, _UNSTEERED, True),
    "pplm_10_against_1": Workload("gpt2", 20, _WORDS, sides.one_at_a_time, True),
    **{f"value_{samples}": _against_plain("distilgpt2", sides.with_value, samples) for samples in (1, 64)},
    **{f"vector_{samples}": _against_plain("smol", sides.with_vector, samples) for samples in (1, 64)},
    **{f"voice_{samples}": _against_plain("smol", sides.with_voice, samples) for samples in (1, 64)},
    **{f"adapter_{samples}": _against_plain("smol", sides.with_adapter, samples) for samples in (1, 64)},
    "light_step": Workload("distilgpt2", 40, *_pair(training_sides.light_step, "is_stock", False, True)),
    "planned": Workload("distilgpt2", 80, *_pair(sides.planned, "has_plan", True, False), True),
    "encoder_epoch": Workload("distilgpt2", 256, *_pair(training_sides.encoder_epoch, "is_cached", True, False)),
    "candidates_10x": Workload("distilgpt2", 4, *_pair(sides.resample, "candidates", 640, 64), True),
    "prompts_10x": Workload("distilgpt2", 4, *_pair(partial(sides.generate, length=4), "prompts", 640, 64), True),
    "documents_10x": Workload("distilgpt2", 4, *_pair(sides.score, "documents", 640, 64), True),
    "iterations_10x": Workload("distilgpt2", 2, *_pair(_WORDS, "pplm", Pplm(num_iterations=30), Pplm()), True),
}


def _timed(work: Callable[[], object], device: str) -> Timing:
    seconds, told = seconds_of(work, device)
    if isinstance(told, Timing):
        return told
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    most = host if device == "cpu" else torch.cuda.max_memory_allocated() / 2**20
    return Timing(told if isinstance(told, float) else seconds, most)


def _serve(side: Callable[[Bench], Work], counted: Any, bench: Bench, size: int, pipe: Connection) -> None:
    os.dup2(os.open(bench.folder / _LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    work = side(bench)
    work(size if bench.compile else 2)
    pipe.send("ready")
    while pipe.recv() == "time":
        pipe.send(_timed(partial(work, size), bench.device))
    work = counted(bench) if counted else work
    with Flops() as flops:
        work(size)
    pipe.send((*flops.least_seconds(bench.device), bandwidth(bench.device)))


def measure(workload: Workload, bench: Bench, repeats: int) -> list[str]:
    context, pipes, processes = multiprocessing.get_context("forkserver"), [], []
    context.set_forkserver_preload(["training_sides"])
    for side in (workload.ours, workload.baseline):
        pipe, far_end = context.Pipe()
        given = (side, workload.counted, bench, workload.size, far_end)
        processes.append(context.Process(target=_serve, args=given, daemon=True))
        processes[-1].start()
        far_end.close()
        pipe.recv()
        pipes.append(pipe)

    def ask(pipe: Connection, what: str) -> Any:
        pipe.send(what)
        return pipe.recv()

    pairs = [[ask(pipe, "time") for pipe in pipes] for _ in range(repeats)]
    by_arithmetic, by_memory, bytes_a_second = ask(pipes[0], "count")
    for process in processes:
        process.kill()
        process.join()
    ours, theirs = (statistics.median(seconds for seconds, _ in side) for side in zip(*pairs, strict=True))
    ratios = sorted(a / b if workload.is_cost else b / a for (a, _), (b, _) in pairs)
    ratio = f"{statistics.median(ratios):.2f}× {'the time' if workload.is_cost else 'as fast'}"
    memory = " / ".join(f"{most:,.0f}" if most else "not known" for _, most in pairs[-1])
    bound = "arithmetic" if by_arithmetic > by_memory else f"memory, {bytes_a_second / 1e9:.0f} GB/s"
    share = f"{(by_arithmetic + by_memory) / ours:.0%} ({bound})"
    return [f"{ours:.3g}", f"{theirs:.3g}", f"{ratio} ({ratios[0]:.2f}–{ratios[-1]:.2f})", memory, share]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"By default all of: {', '.join(WORKLOADS)}.")
    parser.add_argument("--targets", action="store_true", help=f"Only {', '.join(TARGETS)}.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--from_config", action="store_true", help="Build the models, with random weights.")
    parser.add_argument("--precision", choices=("fp32", "bf16", "int8"), help="Of our side's LM.")
    parser.add_argument("--compile", action="store_true", help="Compile our side's steps.")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if args.repeats < 1 or not set(args.workloads) <= set(WORKLOADS):
        parser.error(f"give one repeat or more, and workloads among {', '.join(WORKLOADS)}")
    chosen = {name: WORKLOADS[name] for name in args.workloads or (TARGETS if args.targets else WORKLOADS)}
    columns = ["Workload", "Ours, s", "Baseline, s", "Ratio (range)", "Peak MiB, ours / baseline", "Share of the limit"]
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(STEERLET_CACHE=f"{root}/cache", HF_HUB_DISABLE_PROGRESS_BARS="1")
        names: dict[str, str] = {} if args.from_config else dict(stand_ins.NAMES)
        print("docs/results.md names each baseline. A row takes a few minutes.", file=sys.stderr)
        print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
        for name, workload in chosen.items():
            folder = Path(tempfile.mkdtemp(dir=root))
            bench = Bench("", args.device, folder, args.precision, args.compile)
            if why := workload.lacks and workload.lacks(bench):
                print(f"{name} is skipped: {why}.", file=sys.stderr)
                continue
            if workload.model not in names:
                dtype = torch.float32 if workload.model in stand_ins.NAMES else torch.bfloat16
                names[workload.model] = stand_ins.build(workload.model, Path(root), dtype, args.device)
            bench = replace(bench, name=names[workload.model])
            try:
                print(f"| {' | '.join([name, *measure(workload, bench, args.repeats)])} |", flush=True)
            except (EOFError, ConnectionError):
                sys.exit(f"{(folder / _LOG).read_text()}A side of {name} stopped.")


if __name__ == "__main__":
    main()
