"""Loading, listening, and stopping."""

import asyncio
import ipaddress
import math
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import uvicorn
from fastapi import FastAPI

from steerlet.console import notice, printable, quiet_repeats
from steerlet.errors import Stopped, UserError, first_line
from steerlet.processes import STOP_SIGNALS
from steerlet.serving.admission import Admission
from steerlet.serving.app import build_app
from steerlet.serving.engine import Engine
from steerlet.serving.settings import API_KEY, Serving

_SECONDS_TO_SAY_SO = 5  # After the grace period, for the errors to reach their clients


class _Server(uvicorn.Server):
    """An HTTP server that gives each open request an error after the grace period, so that every stream ends."""

    def __init__(self, app: FastAPI, engine: Engine, grace_seconds: float) -> None:
        patience = math.ceil(grace_seconds) + _SECONDS_TO_SAY_SO
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=patience))
        self.engine = engine
        self.grace_seconds = grace_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self.grace_seconds, self.engine.stop)
        await super().shutdown(sockets)

    def run_with_engine(self, listener: socket.socket) -> None:
        """Run the engine on this thread and HTTP on another, until either stops."""
        for signum in STOP_SIGNALS:
            signal.signal(signum, self.handle_exit)
        with ThreadPoolExecutor(1, "http") as thread:
            done = thread.submit(self.run, [listener])
            done.add_done_callback(lambda _: self.engine.stop())
            try:
                self.engine.run()
            finally:
                self.should_exit = True
        done.result()


def _listening(settings: Serving) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise UserError(f"cannot listen on {settings.host}:{settings.port}: {first_line(error)}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _announce(listener: socket.socket, admission: Admission, has_key: bool) -> None:
    """Print the address, and warn if it is open to all."""
    address, port = listener.getsockname()[:2]
    if not (has_key or ipaddress.ip_address(address).is_loopback):
        notice(f"Anyone who can reach {address} can use this server. Set {API_KEY}.")
    host = f"[{address}]" if ":" in address else address
    model = f"{admission.usual.lm.name} as {admission.settings.name!r}"
    print(printable(f"Serving {model} at http://{host}:{port}/v1. Guides: {admission.names_of_guides}."), flush=True)


def serve(arguments: dict[str, Any], settings: Serving) -> None:
    """Serve until a signal, which lets the requests that are under way finish, for a while.

    `arguments` are those of `generate`.
    """
    with _listening(settings) as listener, quiet_repeats(), suppress(Stopped):
        admission = Admission(arguments, settings)
        api_key = os.environ.get(API_KEY)
        admission.usual.lm.warm_up()
        _announce(listener, admission, has_key=bool(api_key))
        engine = Engine(admission.usual.lm, admission.usual.resampler.batch_size)
        app = build_app(admission, engine, api_key)
        _Server(app, engine, settings.grace_seconds).run_with_engine(listener)
