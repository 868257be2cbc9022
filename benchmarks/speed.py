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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import peers
import portable_sides
import sides
import stand_ins
import torch
import training_sides
from limits import Flops, bandwidth, seconds_of
from sides import PROMPT_TOKENS, Bench, Timing, Work

from steerlet import Pplm
from steerlet.models.settings import Precision

#: It sets one side of a workload up, and gives the work that is timed.
Side = Callable[[Bench], Work]

_LOG = "messages.txt"  # What the sides print, which is shown only if one fails
_COLUMNS = ("Workload", "Ours, s", "Baseline, s", "Ratio (range)", "Peak MiB, ours / baseline", "Share of the limit")
_WARM_UP_SIZE = 2


@dataclass(frozen=True)
class Workload:
    """Two ways to do the same work.

    Attributes:
        model: Its name in `stand_ins`.
        size: What the sides' work is given, which is most often the number of new tokens.
        is_cost: The ratio is ours over the baseline's, and less is better.
        lacks: It says why the workload cannot be run here, if it cannot.
        counted: Where our side is another process, the same work in this one, so that its products can be counted.
    """

    model: str
    size: int
    ours: Side
    baseline: Side
    is_cost: bool = False
    lacks: Callable[[Bench], str | None] | None = None
    counted: Side | None = None


def _negatives(model: str) -> Workload:
    baseline = partial(sides.stock, prefixes=4, length=PROMPT_TOKENS, samples=16, top_k=0)
    return Workload(model, 40, sides.negatives, baseline)


def _against_transformers(model: str, samples: int) -> Workload:
    ours = partial(sides.generate, length=PROMPT_TOKENS, samples=samples, top_k=10)
    baseline = partial(sides.stock, prefixes=1, length=PROMPT_TOKENS, samples=samples, top_k=10)
    return Workload(model, 40, ours, baseline, is_cost=samples == 1)


def _against_plain(model: str, guided: Callable[..., Work], samples: int) -> Workload:
    plain = partial(sides.generate, length=PROMPT_TOKENS, samples=samples)
    return Workload(model, 40, partial(guided, samples=samples), plain, is_cost=True)


def _varying(side: Callable[..., Work], keyword: str, ours: object, baseline: object) -> tuple[Side, Side]:
    """Two sides that differ in one keyword."""
    return partial(side, **{keyword: ours}), partial(side, **{keyword: baseline})


def _in_precision(bench: Bench, precision: Precision, samples: int) -> Work:
    return sides.generate(replace(bench, precision=precision), length=PROMPT_TOKENS, samples=samples)


def _against_llama_cpp(precision: Precision, kinds: tuple[str, ...], samples: int) -> Workload:
    ours = partial(_in_precision, precision=precision, samples=samples)
    baseline = partial(peers.llama_cpp, kinds=kinds, samples=samples)
    return Workload("smol", 40, ours, baseline, is_cost=samples == 1, lacks=peers.lacks_llama_cpp)


def _lacks_a_cpu(bench: Bench) -> str | None:
    return None if bench.device == "cpu" else "int8 is for a CPU"


def _lacks_a_gpu(bench: Bench) -> str | None:
    return "it is for a GPU" if bench.device == "cpu" else None


def _int8(samples: int) -> Workload:
    ours, baseline = _varying(partial(_in_precision, samples=samples), "precision", "int8", "fp32")
    return Workload("smol", 40, ours, baseline, is_cost=True, lacks=_lacks_a_cpu)


def _on_a_gpu(model: str, samples: int) -> Workload:
    ours = partial(sides.generate, length=1024, samples=samples, top_k=50)
    baseline = partial(sides.stock, prefixes=1, length=1024, samples=samples, top_k=50)
    return Workload(model, 128, ours, baseline, lacks=_lacks_a_gpu)


def _portable(bench: Bench, work: str, **arguments: Any) -> Work:
    return portable_sides.SIDES[work](bench.name, bench.device, str(bench.folder), **arguments)


def _against_release(model: str, size: int, work: str, **arguments: Any) -> Workload:
    ours, baseline = _varying(partial(peers.at_commit, work=work, **arguments), "commit", None, peers.RELEASED)
    counted = partial(_portable, work=work, **arguments)
    return Workload(model, size, ours, baseline, is_cost=work != "unequal", lacks=peers.lacks_release, counted=counted)


def _ten_times(side: Callable[..., Work], keyword: str) -> Workload:
    """Whether the time grows in proportion to the work."""
    return Workload("distilgpt2", 4, *_varying(side, keyword, 640, 64), is_cost=True)


_WORDS = partial(sides.generate, length=5, words="weather", samples=10)
_UNSTEERED = partial(sides.stock, prefixes=1, length=5, samples=10, top_k=10)
TARGETS = {
    "one_fp32": _against_llama_cpp("fp32", ("F32",), 1),
    "one_int8": _against_llama_cpp("int8", ("Q8_0",), 1),
    "many_fp32": _against_llama_cpp("fp32", ("F32", "Q8_0"), 64),
    "int8_1": _int8(1),
    "int8_64": _int8(64),
    "negatives_distilgpt2": _negatives("distilgpt2"),
    "energy_steps": _against_release("distilgpt2", 5, "energy_step", encoder="distilbert/distilroberta-base"),
    "pplm_1": _against_release("gpt2", 50, "pplm", samples=1),
    "pplm_10": _against_release("gpt2", 50, "pplm", samples=10),
    "smol_1": _against_release("smol", 40, "plain", samples=1),
    "smol_64": _against_release("smol", 40, "plain", samples=64),
    "distilgpt2_1": _against_release("distilgpt2", 40, "plain", samples=1),
    "distilgpt2_64": _against_release("distilgpt2", 40, "plain", samples=64),
    "unequal_gemma2": _against_release("gemma2", 20, "unequal"),
    "unequal_lora": _against_release("smol", 20, "unequal", has_adapter=True),
}
WORKLOADS = {
    **TARGETS,
    "llama_1b_1": _on_a_gpu("llama_1b", 1),
    "llama_1b_64": _on_a_gpu("llama_1b", 64),
    "qwen3_8b_1": _on_a_gpu("qwen3_8b", 1),
    "qwen3_8b_64": _on_a_gpu("qwen3_8b", 64),
    "generate_distilgpt2": _against_transformers("distilgpt2", 64),
    "negatives_smol": _negatives("smol"),
    "generate_one": _against_transformers("smol", 1),
    "generate_smol": _against_transformers("smol", 64),
    "pplm_words": Workload("gpt2", 50, _WORDS, _UNSTEERED, is_cost=True),
    "pplm_head": Workload("gpt2", 50, sides.with_head, _UNSTEERED, is_cost=True),
    "pplm_10_against_1": Workload("gpt2", 20, _WORDS, sides.one_at_a_time, is_cost=True),
    "value_1": _against_plain("distilgpt2", sides.with_value, 1),
    "value_64": _against_plain("distilgpt2", sides.with_value, 64),
    "vector_1": _against_plain("smol", sides.with_vector, 1),
    "vector_64": _against_plain("smol", sides.with_vector, 64),
    "voice_1": _against_plain("smol", sides.with_voice, 1),
    "voice_64": _against_plain("smol", sides.with_voice, 64),
    "adapter_1": _against_plain("smol", sides.with_adapter, 1),
    "adapter_64": _against_plain("smol", sides.with_adapter, 64),
    "light_step": Workload("distilgpt2", 40, *_varying(training_sides.light_step, "is_stock", False, True)),
    "planned": Workload("distilgpt2", 80, *_varying(sides.planned, "has_plan", True, False), is_cost=True),
    "encoder_epoch": Workload("distilgpt2", 256, *_varying(training_sides.encoder_epoch, "is_cached", True, False)),
    "candidates_10x": _ten_times(sides.resample, "candidates"),
    "prompts_10x": _ten_times(partial(sides.generate, length=4), "prompts"),
    "documents_10x": _ten_times(sides.score, "documents"),
    "iterations_10x": Workload(
        "distilgpt2", 2, *_varying(_WORDS, "pplm", Pplm(num_iterations=30), Pplm()), is_cost=True
    ),
}


class Limit(NamedTuple):
    """The least seconds for our side's products, in those that arithmetic bounds and those that memory does."""

    by_arithmetic: float
    by_memory: float
    bytes_a_second: float


class Measured(NamedTuple):
    """Each repeat of both sides."""

    ours: list[Timing]
    baseline: list[Timing]
    limit: Limit


def _timed(work: Callable[[], object], device: str) -> Timing:
    seconds, result = seconds_of(work, device)
    if isinstance(result, Timing):
        return result
    if isinstance(result, float):  # The work says itself which of its seconds count.
        seconds = result
    if device == "cpu":
        return Timing(seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10)
    return Timing(seconds, torch.cuda.max_memory_allocated() / 2**20)


def _serve(side: Side, workload: Workload, bench: Bench, pipe: Connection) -> None:
    """Set a side up, time its work each time that the pipe asks, and at last count its products."""
    log = os.open(bench.folder / _LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, sys.stderr.fileno())
    work = side(bench)
    work(workload.size if bench.compile else _WARM_UP_SIZE)
    pipe.send("ready")
    while pipe.recv() == "time":
        pipe.send(_timed(partial(work, workload.size), bench.device))
    if workload.counted:
        work = workload.counted(bench)
    with Flops() as flops:
        work(workload.size)
    pipe.send(Limit(*flops.least_seconds(bench.device), bandwidth(bench.device)))


@contextmanager
def _started(side: Side, workload: Workload, bench: Bench) -> Iterator[Callable[[str], Any]]:
    """A side that is ready in a process of its own, as a function that asks it to "time" or to "count"."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["training_sides"])
    pipe, far_end = context.Pipe()
    process = context.Process(target=_serve, args=(side, workload, bench, far_end), daemon=True)
    process.start()
    far_end.close()

    def ask(what: str) -> Any:
        pipe.send(what)
        return pipe.recv()

    try:
        pipe.recv()
        yield ask
    finally:
        process.kill()
        process.join()


def in_turns(workload: Workload, bench: Bench, repeats: int) -> Measured:
    """Time both sides, one repeat of each at a time."""
    ours = []
    baseline = []
    with (
        _started(workload.ours, workload, bench) as ask_ours,
        _started(workload.baseline, workload, bench) as ask_baseline,
    ):
        for _ in range(repeats):
            ours.append(ask_ours("time"))
            baseline.append(ask_baseline("time"))
        return Measured(ours, baseline, ask_ours("count"))


def apart(workload: Workload, bench: Bench, repeats: int) -> Measured:
    """Time all of our side, and then all of the baseline, so that only one model is in memory."""
    with _started(workload.ours, workload, bench) as ask:
        ours = [ask("time") for _ in range(repeats)]
        limit = ask("count")
    with _started(workload.baseline, workload, bench) as ask:
        baseline = [ask("time") for _ in range(repeats)]
    return Measured(ours, baseline, limit)


def _memory(timing: Timing) -> str:
    return f"{timing.mib:,.0f}" if timing.mib else "not known"


def _cells(measured: Measured, is_cost: bool) -> list[str]:
    """A row of the table, but for its name."""
    ratios = []
    for ours, baseline in zip(measured.ours, measured.baseline, strict=True):
        ratios.append(ours.seconds / baseline.seconds if is_cost else baseline.seconds / ours.seconds)
    meaning = "the time" if is_cost else "as fast"
    our_seconds = statistics.median(timing.seconds for timing in measured.ours)
    baseline_seconds = statistics.median(timing.seconds for timing in measured.baseline)

    limit = measured.limit
    bound = "arithmetic"
    if limit.by_memory >= limit.by_arithmetic:
        bound = f"memory, {limit.bytes_a_second / 1e9:.0f} GB/s"
    return [
        f"{our_seconds:.3g}",
        f"{baseline_seconds:.3g}",
        f"{statistics.median(ratios):.2f}× {meaning} ({min(ratios):.2f}–{max(ratios):.2f})",
        f"{_memory(measured.ours[-1])} / {_memory(measured.baseline[-1])}",
        f"{(limit.by_arithmetic + limit.by_memory) / our_seconds:.0%} ({bound})",
    ]


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"By default all of: {', '.join(WORKLOADS)}.")
    parser.add_argument("--targets", action="store_true", help=f"Only {', '.join(TARGETS)}.")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--lm", help="A model to take the place of each workload's own.")
    parser.add_argument("--from_config", action="store_true", help="Build the models, with random weights.")
    parser.add_argument("--precision", choices=("fp32", "bf16", "int8"), help="Of our side's LM.")
    parser.add_argument("--compile", action="store_true", help="Compile our side's steps.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--size", type=int, help="In place of each workload's own, such as its 40 new tokens.")
    parser.add_argument("--apart", action="store_true", help="Run one side after the other, where both would not fit.")
    flags = parser.parse_args()
    if flags.repeats < 1 or not set(flags.workloads) <= set(WORKLOADS):
        parser.error(f"give one repeat or more, and workloads among {', '.join(WORKLOADS)}")
    return flags


def _model_for(workload: Workload, flags: argparse.Namespace, root: Path) -> str:
    """A name on the Hub, or the folder of a stand-in, which is built once."""
    if flags.lm:
        return flags.lm
    is_downloadable = workload.model in stand_ins.NAMES
    if is_downloadable and not flags.from_config:
        return stand_ins.NAMES[workload.model]
    if not (root / workload.model).exists():
        stand_ins.build(workload.model, root, torch.float32 if is_downloadable else torch.bfloat16, flags.device)
    return str(root / workload.model)


def _run(name: str, flags: argparse.Namespace, root: Path) -> None:
    """Print one workload's row."""
    workload = WORKLOADS[name]
    if flags.size:
        workload = replace(workload, size=flags.size)
    with tempfile.TemporaryDirectory(dir=root) as folder:
        bench = Bench("", flags.device, Path(folder), flags.precision, flags.compile)
        why_not = workload.lacks(bench) if workload.lacks else None
        if why_not:
            print(f"{name} is skipped: {why_not}.", file=sys.stderr)
            return
        bench = replace(bench, name=_model_for(workload, flags, root))
        measure = apart if flags.apart else in_turns
        try:
            measured = measure(workload, bench, flags.repeats)
        except (EOFError, ConnectionError):
            sys.exit(f"{(bench.folder / _LOG).read_text()}A side of {name} stopped.")
    _print_row([name, *_cells(measured, workload.is_cost)])


def main() -> None:
    flags = _flags()
    names = flags.workloads
    if not names:
        names = list(TARGETS if flags.targets else WORKLOADS)
    with tempfile.TemporaryDirectory() as root:
        os.environ.update(STEERLET_CACHE=f"{root}/cache", HF_HUB_DISABLE_PROGRESS_BARS="1")
        print("docs/results.md names each baseline. A row takes a few minutes.", file=sys.stderr)
        _print_row(_COLUMNS)
        _print_row(["---"] * len(_COLUMNS))
        for name in names:
            _run(name, flags, Path(root))


if __name__ == "__main__":
    main()
