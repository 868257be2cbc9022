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
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from against import installed
from openai import OpenAI

from steerlet.data.everyday import everyday_prompts

CLIENTS = 32
_OPENINGS = everyday_prompts(False, "train")


class Server(NamedTuple):
    client: OpenAI
    process: psutil.Process


@contextmanager
def serving(flags: list[str], commit: str | None = None) -> Iterator[Server]:
    """`steerlet serve`, once it has answered a first request. It runs the code of `commit`, if one is given."""
    command = [sys.executable, "-m", "steerlet", "serve", "--port=0", *flags]
    with tempfile.TemporaryDirectory() as site:
        environment = installed(commit, Path(site)) if commit else None
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            try:
                url = re.search(r"http://\S+/v1", process.stdout.readline())[0]
                client = OpenAI(base_url=url, api_key="none", max_retries=0)
                client.completions.create(**equal(0), n=2)
                yield Server(client, psutil.Process(process.pid))
            finally:
                process.terminate()


def equal(number: int) -> dict[str, Any]:
    """A request that differs from the others only in its seed."""
    return {"model": "steerlet", "prompt": "The senator said", "max_tokens": 32, "seed": number}


def mixed(number: int, lengths: tuple[int, ...] = (8, 16, 32, 96), most_openings: int = 8) -> dict[str, Any]:
    """A request with a sampler, a length and a prompt of its own."""
    draws = random.Random(number)
    request = equal(number)
    request["temperature"] = draws.choice([0.7, 1.0])
    request["top_p"] = draws.choice([0.9, 1.0])
    request["max_tokens"] = draws.choice(lengths)
    request["prompt"] = " ".join(draws.choices(_OPENINGS, k=draws.randint(1, most_openings)))
    return request


def rate(client: OpenAI, clients: int, request: Callable[[int], dict[str, Any]]) -> str:
    """The throughput and the wait, when so many clients send three requests each, or six in all."""

    def ask(number: int) -> tuple[int, float]:
        started = time.perf_counter()
        reply = client.completions.create(**request(number))
        return reply.usage.completion_tokens, time.perf_counter() - started

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        answers = list(threads.map(ask, range(max(3 * clients, 6))))
    seconds = time.perf_counter() - started
    tokens, waits = zip(*answers, strict=True)
    return f"{sum(tokens) / seconds:.0f} tokens a second, median wait {statistics.median(waits):.1f} s"


def throughput(server: Server) -> None:
    for clients, request in ((1, equal), (CLIENTS, equal), (CLIENTS, mixed)):
        print(f"{clients} clients, {request.__name__}: {rate(server.client, clients, request)}.", flush=True)


def latency(server: Server) -> None:
    client = server.client

    def seconds_of_a_short_reply(seed: int) -> float:
        request = equal(seed)
        request.update(max_tokens=16, temperature=0.7)
        started = time.perf_counter()
        client.completions.create(**request)
        return time.perf_counter() - started

    alone = statistics.median(map(seconds_of_a_short_reply, range(7)))
    long_request = equal(0)
    long_request.update(max_tokens=500, temperature=0)
    with client.completions.create(**long_request, stream=True) as long_reply:
        next(long_reply)
        beside = statistics.median(map(seconds_of_a_short_reply, range(7)))
        health = client.get(str(client.base_url).replace("/v1/", "/health"), cast_to=object)
        if not health["requests"]:
            print("The long reply ended before the last short one.")
    print(f"Medians of 7: {alone:.2f} s alone, and {beside:.2f} s beside a long reply: {beside / alone:.2f} times.")


def seeds(server: Server) -> None:
    import steerlet

    def served(request: dict[str, Any]) -> str:
        return server.client.completions.create(**request).choices[0].text

    requests = list(map(mixed, range(CLIENTS)))
    with ThreadPoolExecutor(CLIENTS) as threads:
        texts = list(threads.map(served, requests))

    command = server.process.cmdline()
    lm = steerlet.load_lm(command[command.index("--lm") + 1])
    alike = 0
    for request, text in zip(requests, texts, strict=True):
        settings = {name: request[name] for name in ("seed", "temperature", "top_p")}
        settings.update(max_new_tokens=request["max_tokens"], top_k=0)
        (alone,) = steerlet.generate(request["prompt"], lm=lm, **settings)
        if alone.text == text:
            alike += 1
    print(f"{alike} of {CLIENTS} replies that were served at once are those of generate.")


def memory(server: Server, requests: int) -> None:
    def ask(number: int) -> None:
        request = mixed(number, lengths=(1, 2, 4, 8), most_openings=16)
        request["n"] = 2 if number % 3 == 2 else 1
        request["temperature"] = 0.5 + number % 97 / 100  # More samplers than the server keeps generators for
        with server.client.completions.create(**request, stream=True) as stream:
            if number % 5 == 0:
                next(stream)
            elif not list(stream)[-1].choices[0].finish_reason:
                raise RuntimeError(f"request {number} was cut short")

    between_reports = max(requests // 10, 1)
    with ThreadPoolExecutor(CLIENTS) as threads:
        for start in range(0, requests, between_reports):
            end = start + between_reports
            list(threads.map(ask, range(start, end)))
            print(f"After {end:,} requests: {server.process.memory_info().rss / 2**20:,.0f} MiB", flush=True)


def main() -> None:
    warnings.filterwarnings("ignore", "deprecated")  # The client says so of the route for completions.
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    trials = {"latency": latency, "throughput": throughput, "seeds": seeds}
    parser.add_argument("what", nargs="+", choices=[*trials, "memory"])
    parser.add_argument("--requests", type=int, default=20_000, help="For memory.")
    parser.add_argument("--commit", help="Serve with that commit's code, and not the working tree's.")
    args, flags = parser.parse_known_args()
    with serving(flags, args.commit) as server:
        for name in args.what:
            if name == "memory":
                memory(server, args.requests)
            else:
                trials[name](server)


if __name__ == "__main__":
    main()
