"""Time the sampling of negatives beside `transformers.generate`, in fp32 on the CPU.

Each side runs in a process of its own, so that its peak memory is its own. The two take turns, so that a machine whose
speed drifts treats them alike. Both count the prefill; neither counts loading or a first, short call.
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch
from transformers import AutoModelForCausalLM

from steerlet.generation.loop import decode
from steerlet.lm.frozen import load_lm
from steerlet.lm.settings import DEFAULT_LM, Sampling

Sampler = Callable[[torch.Tensor, int, int], torch.Tensor]


def ours(name: str) -> Sampler:
    lm = load_lm(name, device="cpu")

    def sample(prefixes: torch.Tensor, samples: int, new_tokens: int) -> torch.Tensor:
        keys = [[(row, sample) for sample in range(samples)] for row in range(len(prefixes))]
        return decode(lm, lm.prefill(prefixes.tolist()), keys, new_tokens, Sampling()).flatten(0, 1)

    return sample


def stock(name: str) -> Sampler:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None  # In negatives, EOS is an ordinary token.

    def sample(prefixes: torch.Tensor, samples: int, new_tokens: int) -> torch.Tensor:
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": samples, "max_new_tokens": new_tokens}
        return model.generate(prefixes, attention_mask=torch.ones_like(prefixes), **options)[:, prefixes.shape[1] :]

    return sample


def serve(side: Callable[[str], Sampler], args: argparse.Namespace, pipe: Connection) -> None:
    sample = side(args.lm)
    prefixes = torch.randint(1000, (args.prefixes, args.prefix_tokens), generator=torch.Generator().manual_seed(0))
    sample(prefixes[:, :4], args.samples, 2)
    pipe.send("ready")
    while pipe.recv():
        start = time.perf_counter()
        tokens = sample(prefixes, args.samples, args.new_tokens)
        seconds = time.perf_counter() - start
        assert tokens.shape == (args.prefixes * args.samples, args.new_tokens)
        pipe.send((seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lm", default=DEFAULT_LM)
    for flag, default in {"prefixes": 4, "samples": 16, "prefix_tokens": 120, "new_tokens": 40, "repeats": 3}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    args = parser.parse_args()

    spawn = multiprocessing.get_context("spawn")
    pipes = {}
    for label, side in {"steerlet": ours, "transformers.generate": stock}.items():
        pipes[label], far_end = spawn.Pipe()
        spawn.Process(target=serve, args=(side, args, far_end), daemon=True).start()
        far_end.close()
        pipes[label].recv()

    seconds: dict[str, list[float]] = {label: [] for label in pipes}
    peak = {}
    for _ in range(args.repeats):
        for label, pipe in pipes.items():
            pipe.send(True)
            taken, peak[label] = pipe.recv()
            seconds[label].append(taken)

    print(f"{args.lm}: {args.prefixes} × {args.samples} samples, {args.prefix_tokens} + {args.new_tokens} tokens")
    for label, pipe in pipes.items():
        pipe.send(False)
        print(f"{label:22} {statistics.median(seconds[label]):6.2f} s   peak memory {peak[label]:6,.0f} MiB")
    ratios = [slow / fast for fast, slow in zip(*seconds.values(), strict=True)]
    print(f"ratio {statistics.median(ratios):.2f}× (pairs: {', '.join(f'{ratio:.2f}' for ratio in ratios)})")


if __name__ == "__main__":
    main()
