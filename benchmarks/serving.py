"""A real server on loopback: the tokens a second of 16 clients against one's, and its memory over many requests."""

import argparse
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from openai import OpenAI

CLIENTS = 16


def rate(client: OpenAI, clients: int, tokens: int) -> float:
    def ask(seed: int) -> int:
        reply = client.completions.create(model="steerlet", prompt="The senator said", max_tokens=tokens, seed=seed)
        return reply.usage.completion_tokens

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        return sum(threads.map(ask, range(2 * clients))) / (time.perf_counter() - started)


def soak(client: OpenAI, server: psutil.Process, requests: int, tokens: int) -> None:
    """Every fifth client leaves after its first piece. Any other that fails raises."""

    def ask(number: int) -> None:
        prompt = "The senator said" + " again" * (number % 7)
        with client.completions.create(model="steerlet", prompt=prompt, max_tokens=tokens, stream=True) as stream:
            if number % 5 == 0:
                next(stream)
            elif not list(stream)[-1].choices[0].finish_reason:
                raise RuntimeError(f"request {number} was cut short")

    with ThreadPoolExecutor(CLIENTS) as threads:
        for start in range(0, requests, size := max(requests // 5, 1)):
            list(threads.map(ask, range(start, start + size)))
            print(f"After {start + size:,} requests: {server.memory_info().rss / 2**20:,.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `steerlet serve`.")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--requests", type=int, default=1000)
    args, flags = parser.parse_known_args()
    command = [sys.executable, "-m", "steerlet", "serve", "--port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            client = OpenAI(
                base_url=re.search(r"http://\S+/v1", server.stdout.readline())[0], api_key="none", max_retries=0
            )
            rate(client, 1, 2)
            pairs = [(rate(client, 1, args.tokens), rate(client, CLIENTS, args.tokens)) for _ in range(args.repeats)]
            for one, many in pairs:
                print(f"One client: {one:.1f} tokens a second. {CLIENTS}: {many:.1f}.")
            if pairs:
                print(f"Median ratio: {statistics.median(many / one for one, many in pairs):.1f}")
            soak(client, psutil.Process(server.pid), args.requests, args.tokens)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
