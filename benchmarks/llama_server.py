"""llama.cpp's server on loopback. conda-forge has it."""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

PROGRAM = "llama-server"
#: It passes by any proxy that the environment names.
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
#: Added to a token's logit, it makes the server draw that token.
_FORCING_BIAS = 1000
_SECONDS_BETWEEN_POLLS = 0.05


class Likeliest(NamedTuple):
    """The likeliest next tokens: their `ids` and `log_probs`, each [count]."""

    ids: torch.Tensor
    log_probs: torch.Tensor


@dataclass(frozen=True)
class Server:
    """A llama-server that is running."""

    url: str
    process: subprocess.Popen

    def ask(self, route: str, body: dict[str, Any] | None = None) -> Any:
        """The JSON answer to a POST of that body, or with none to a GET."""
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"})
        with _DIRECT.open(request) as response:
            return json.loads(response.read().decode(errors="replace"))

    def log_probs(self, ids: list[int], count: int, letter: int, **fields: Any) -> Likeliest:
        """The `count` likeliest next tokens, and their log-probabilities. `fields` go into the request.

        It reports none where it draws a part of a character, so it is made to draw the token `letter`.
        """
        body = {
            "prompt": ids,
            "n_predict": 1,
            "n_probs": count,
            "logit_bias": [[letter, _FORCING_BIAS]],
            "cache_prompt": False,  # With a recurrent LM, the server may abort on a prompt that it has cached whole.
            **fields,
        }
        tokens = self.ask("/completion", body)["completion_probabilities"][0]["top_logprobs"]
        return Likeliest(
            ids=torch.tensor([token["id"] for token in tokens]),
            log_probs=torch.tensor([token["logprob"] for token in tokens]),
        )


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_until_ready(server: Server, log: Path) -> None:
    while server.process.poll() is None:
        try:
            server.ask("/health")
            return
        except OSError:
            time.sleep(_SECONDS_BETWEEN_POLLS)
    raise RuntimeError(f"{PROGRAM} did not start:\n{log.read_text(errors='replace')[-2000:]}")


@contextmanager
def serving(model: Path, *flags: object, port: int = 0) -> Iterator[Server]:
    """Run llama-server on a GGUF model meanwhile, by default on a free port. Its log goes beside the model."""
    if not port:
        port = _free_port()
    command = [PROGRAM, "--model", model, "--host", "127.0.0.1", "--port", port, "--threads", torch.get_num_threads()]
    command += ["--no-warmup", *flags]
    log = model.with_suffix(".log")
    with log.open("w") as output:
        process = subprocess.Popen([str(part) for part in command], stdout=output, stderr=output)
    try:
        server = Server(f"http://127.0.0.1:{port}", process)
        _wait_until_ready(server, log)
        yield server
    finally:
        process.kill()
        process.wait()
