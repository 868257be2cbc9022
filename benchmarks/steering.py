"""Time bag-of-words steering beside unsteered `transformers.generate` and a plain PPLM, in fp32 on the CPU.

The first two take turns, and ratios are medians over the pairs. The plain version writes one sample at a time, so it is
timed on one, and that time is multiplied by their number. Peak memory is then compared at 3 and at 12 iterations.
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from plain_pplm import plain_pplm

import steerlet
from steerlet.generation.generate import Writer

PROMPT, TOPIC, SAMPLES, TOKENS = "The issue focused on", "weather", 10, 50


def steer(lm: Any, tokens: int = TOKENS, **settings: Any) -> Callable[[], Any]:
    lm.stops = []  # Every side writes all its tokens.
    writer = Writer(lm=lm, words=TOPIC, samples=SAMPLES, max_new_tokens=tokens, progress=False, **settings)
    return lambda: list(writer.write(PROMPT))


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def peak_memory(name: str, iterations: int) -> float:
    steer(steerlet.load_lm(name, device="cpu"), 6, pplm=steerlet.Pplm(num_iterations=iterations))()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lm", default="openai-community/gpt2")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    logging.getLogger("steerlet").setLevel(logging.ERROR)
    for iterations in (3, 12):  # First, since a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(peak_memory, args.lm, iterations).result()
        print(f"peak memory at {iterations} iterations: {peak:,.0f} MiB")

    lm = steerlet.load_lm(args.lm, device="cpu")
    context = lm.tokens.context(lm.tokens.encode([PROMPT])[0])
    lm.model.generation_config.eos_token_id = None
    given = torch.tensor([context])

    def stock(tokens: int = TOKENS) -> None:
        options = {"do_sample": True, "top_k": 10, "num_return_sequences": SAMPLES, "max_new_tokens": tokens}
        lm.model.generate(given, attention_mask=torch.ones_like(given), **options)

    def choose(p: torch.Tensor) -> int:
        top = p.topk(10)
        return int(top.indices[top.values.multinomial(1)])

    steer(lm, 2)(), stock(2)
    pairs = [(seconds(steer(lm)), seconds(stock)) for _ in range(args.repeats)]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    bags = [(Writer(lm=lm, words=TOPIC).guides.bags.members[0].ids.tolist(), 1.0)]
    plain = SAMPLES * seconds(lambda: plain_pplm(lm.model, context, TOKENS, steerlet.Pplm(stepsize=0.02), choose, bags))
    ratios = [steered / unsteered for steered, unsteered in pairs]
    print(f"{args.lm}: {SAMPLES} samples × {TOKENS} tokens, 3 iterations")
    print(f"steerlet {ours:.1f} s, unsteered transformers.generate {theirs:.1f} s, plain PPLM {plain:.0f} s")
    print(f"{statistics.median(ratios):.2f}× the unsteered time (pairs: {', '.join(f'{r:.2f}' for r in ratios)})")
    print(f"{plain / ours:.1f}× as fast as the plain version")


if __name__ == "__main__":
    main()
