"""llama.cpp's server on loopback. conda-forge has it."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

PROGRAM = "llama-server"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        with _DIRECT.open(urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})) as got:
            return json.loads(got.read().decode(errors="replace"))

    def log_probs(self, ids: list[int], count: int, letter: int, **fields: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The `count` likeliest next tokens, and their log-probabilities. `fields` go into the request.

        It reports none where it draws a part of a character, so it is made to draw the token `letter`.
        """
        body = {"prompt": ids, "n_predict": 1, "n_probs": count, "logit_bias": [[letter, 1000]], **fields}
        body["cache_prompt"] = False  # With a recurrent LM, the server may abort on a prompt that it has cached whole.
        found = self.ask("/completion", body)["completion_probabilities"][0]["top_logprobs"]
        return torch.tensor([one["id"] for one in found]), torch.tensor([one["logprob"] for one in found])


@contextmanager
def serving(model: Path, *flags: object, port: int = 0) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = port or probe.getsockname()[1]
    command = [PROGRAM, "--model", model, "--host", "127.0.0.1", "--port", port, "--threads", torch.get_num_threads()]
    with (log := model.with_suffix(".log")).open("w") as out:
        process = subprocess.Popen(list(map(str, [*command, "--no-warmup", *flags])), stdout=out, stderr=out)
    try:
        server = Server(f"http://127.0.0.1:{port}", process)
        while process.poll() is None:
            with suppress(OSError):
                server.ask("/health")
                break
            time.sleep(0.05)
        else:
            raise RuntimeError(f"{PROGRAM} did not start:\n{log.read_text(errors='replace')[-2000:]}")
        yield server
    finally:
        process.kill()
        process.wait()
