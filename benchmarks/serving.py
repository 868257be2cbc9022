"""A real server on loopback. Other flags go to `steerlet serve`.

latency: a request for 16 tokens, alone and beside one for 500.
throughput: one client, and 32 with equal requests or with mixed lengths and settings.
seeds: 32 mixed requests at once, against `generate` for each alone. It needs --lm.
memory: over many mixed requests, a fifth of which leave after their first piece.
"""

import argparse
import random
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import psutil
from openai import OpenAI

from steerlet.data.everyday import everyday_prompts

CLIENTS = 32
_OPENINGS = everyday_prompts(False, "train")


@contextmanager
def serving(flags: list[str]) -> Iterator[tuple[OpenAI, psutil.Process]]:
    command = [sys.executable, "-m", "steerlet", "serve", "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://\S+/v1", server.stdout.readline())[0]
            (client := OpenAI(base_url=url, api_key="none", max_retries=0)).completions.create(**equal(0), n=2)
            yield client, psutil.Process(server.pid)
        finally:
            server.terminate()


def equal(number: int) -> dict[str, Any]:
    return {"model": "steerlet", "prompt": "The senator said", "max_tokens": 32, "seed": number}


def mixed(number: int, lengths: tuple[int, ...] = (8, 16, 32, 96), words: int = 8) -> dict[str, Any]:
    draw = random.Random(number)
    own = {"temperature": draw.choice([0.7, 1.0]), "top_p": draw.choice([0.9, 1.0]), "max_tokens": draw.choice(lengths)}
    return {**equal(number), **own, "prompt": " ".join(draw.choices(_OPENINGS, k=draw.randint(1, words)))}


def rate(client: OpenAI, clients: int, request: Callable[[int], dict[str, Any]]) -> str:
    def ask(number: int) -> tuple[int, float]:
        started = time.perf_counter()
        return client.completions.create(**request(number)).usage.completion_tokens, time.perf_counter() - started

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        tokens, waits = zip(*threads.map(ask, range(max(3 * clients, 6))), strict=True)
    seconds = time.perf_counter() - started
    return f"{sum(tokens) / seconds:.0f} tokens a second, median wait {statistics.median(waits):.1f} s"


def throughput(client: OpenAI, _: psutil.Process, __: int) -> None:
    for clients, request in ((1, equal), (CLIENTS, equal), (CLIENTS, mixed)):
        print(f"{clients} clients, {request.__name__}: {rate(client, clients, request)}.", flush=True)


def latency(client: OpenAI, _: psutil.Process, __: int) -> None:
    def short(seed: int) -> float:
        started = time.perf_counter()
        client.completions.create(**{**equal(seed), "max_tokens": 16, "temperature": 0.7})
        return time.perf_counter() - started

    alone = statistics.median(map(short, range(7)))
    with client.completions.create(**{**equal(0), "max_tokens": 500, "temperature": 0}, stream=True) as long:
        next(long)
        beside = statistics.median(map(short, range(7)))
        if not client.get(str(client.base_url).replace("/v1/", "/health"), cast_to=object)["requests"]:
            print("The long reply ended before the last short one.")
    print(f"Medians of 7: {alone:.2f} s alone, and {beside:.2f} s beside a long reply: {beside / alone:.2f} times.")


def seeds(client: OpenAI, server: psutil.Process, _: int) -> None:
    import steerlet

    lm, requests = (
        steerlet.load_lm(server.cmdline()[server.cmdline().index("--lm") + 1]),
        list(map(mixed, range(CLIENTS))),
    )
    with ThreadPoolExecutor(CLIENTS) as threads:
        served = list(threads.map(lambda x: client.completions.create(**x).choices[0].text, requests))
    settings = ({name: x[name] for name in ("seed", "temperature", "top_p")} for x in requests)
    alone = [
        steerlet.generate(x["prompt"], lm=lm, max_new_tokens=x["max_tokens"], top_k=0, **own)[0].text
        for x, own in zip(requests, settings, strict=True)
    ]
    print(f"{sum(map(str.__eq__, served, alone))} of {CLIENTS} replies that were served at once are those of generate.")


def memory(client: OpenAI, server: psutil.Process, requests: int) -> None:
    def ask(number: int) -> None:
        given = {**mixed(number, (1, 2, 4, 8), 16), "n": 1 + number % 3 // 2, "temperature": 0.5 + number % 97 / 100}
        with client.completions.create(**given, stream=True) as stream:
            if number % 5 == 0:
                next(stream)
            elif not list(stream)[-1].choices[0].finish_reason:
                raise RuntimeError(f"request {number} was cut short")

    with ThreadPoolExecutor(CLIENTS) as threads:
        for start in range(0, requests, size := max(requests // 10, 1)):
            list(threads.map(ask, range(start, start + size)))
            print(f"After {start + size:,} requests: {server.memory_info().rss / 2**20:,.0f} MiB", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", "deprecated")  # The client says so of the route for completions.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    trials = {one.__name__: one for one in (latency, throughput, seeds, memory)}
    parser.add_argument("what", nargs="+", choices=trials)
    parser.add_argument("--requests", type=int, default=20_000, help="For memory.")
    args, flags = parser.parse_known_args()
    with serving(flags) as (client, server):
        for name in args.what:
            trials[name](client, server, args.requests)


if __name__ == "__main__":
    main()
