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

from steerlet.console import notice, printable, quiet_repeats
from steerlet.errors import Stopped, UserError, first_line
from steerlet.processes import STOP_SIGNALS
from steerlet.serving.admission import Admission
from steerlet.serving.app import build_app
from steerlet.serving.engine import Engine
from steerlet.serving.settings import API_KEY, Serving

_SECONDS_TO_SAY_SO = 5


class _Server(uvicorn.Server):
    """After the grace period each open request gets an error, so that no stream is left without an end."""

    def __init__(self, app: Any, engine: Engine, grace_seconds: float) -> None:
        patience = math.ceil(grace_seconds) + _SECONDS_TO_SAY_SO
        super().__init__(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=patience))
        self.engine, self.grace_seconds = engine, grace_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self.grace_seconds, self.engine.stop)
        await super().shutdown(sockets)

    def run_with_engine(self, listener: socket.socket) -> None:
        """The engine takes this thread, and HTTP another."""
        for signum in STOP_SIGNALS:
            signal.signal(signum, self.handle_exit)
        with ThreadPoolExecutor(1, "http") as thread:
            (done := thread.submit(self.run, [listener])).add_done_callback(lambda _: self.engine.stop())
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


def serve(arguments: dict[str, Any], settings: Serving) -> None:
    """`arguments` are those of `generate`. A signal lets the requests that are under way finish, for a while."""
    with _listening(settings) as listener, quiet_repeats(), suppress(Stopped):
        admission = Admission(arguments, settings)
        api_key = os.environ.get(API_KEY)
        lm = admission.usual.lm
        lm.warm_up()
        address, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(address).is_loopback):
            notice(f"Anyone who can reach {address} can use this server. Set {API_KEY}.")
        guides = ", ".join(admission.guides.weights) or "none"
        host = f"[{address}]" if ":" in address else address
        told = f"Serving {lm.name} as {settings.name!r} at http://{host}:{port}/v1. Guides: {guides}."
        print(printable(told), flush=True)
        engine = Engine(lm, admission.usual.resampler.batch_size)
        _Server(build_app(admission, engine, api_key), engine, settings.grace_seconds).run_with_engine(listener)
