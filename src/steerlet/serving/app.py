"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from threading import Event
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from steerlet.console import log
from steerlet.serving.admission import Admission
from steerlet.serving.engine import Engine, Job, ShuttingDown
from steerlet.serving.replies import Refusal, Reply
from steerlet.serving.requests import Body, ChatRequest, TextRequest
from steerlet.serving.settings import Serving


async def _read(request: Request, kind: type[Body], limits: Serving) -> Body:
    # A web page can post any other type to a server on its reader's machine.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send the body as application/json.")
    data, most = bytearray(), limits.max_body_bytes
    try:
        async with asyncio.timeout(limits.max_upload_seconds):
            async for chunk in request.stream():
                data += chunk
                if max(len(data), int(request.headers.get("content-length", 0))) > most:
                    raise Refusal(413, f"A request may hold {most:,} bytes.")
    except TimeoutError:
        raise Refusal(408, f"A request must arrive within {limits.max_upload_seconds} seconds.") from None
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0])[:100] if first["loc"] else None
        problem = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        raise Refusal(400, f"{param or 'The body'}: {problem}.", param) from None


class _Mailbox:
    """What the engine's thread has for one request."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.loop, self.dropped = engine, asyncio.get_running_loop(), Event()
        self.queue, self.unfinished = asyncio.Queue[Any](), set[object]()

    def put(self, item: Any) -> None:
        with suppress(RuntimeError):  # The server has stopped.
            self.loop.call_soon_threadsafe(self.queue.put_nowait, item)

    def submit(self, work: Callable[[], Any], size: int = 0) -> None:
        def end(error: BaseException | None) -> None:
            self.unfinished.discard(work)
            if isinstance(error, ShuttingDown):
                self.put(Refusal(503, "The server is shutting down."))
            elif isinstance(error, Refusal):
                self.put(error)
            elif error:
                log.error("A request failed.", exc_info=error)
                self.put(Refusal(500, "Generation failed. The server's log says why."))

        self.unfinished.add(work)
        self.engine.submit(Job(work, end, self.dropped, size))

    async def get(self) -> Any:
        if isinstance(item := await self.queue.get(), Refusal):
            raise item
        return item


async def _chunks(reply: Reply, mailbox: _Mailbox) -> AsyncIterator[dict[str, Any]]:
    for opening in reply.openings():
        yield opening
    while not reply.is_whole:
        yield reply.add(await mailbox.get())


async def _events(reply: Reply, chunks: AsyncIterator[dict[str, Any]], with_usage: bool) -> AsyncIterator[str]:
    try:
        async for chunk in chunks:
            yield f"data: {json.dumps({**chunk, 'usage': None} if with_usage else chunk)}\n\n"
        if with_usage:
            yield f"data: {json.dumps(reply.usage_chunk())}\n\n"
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.body)}\n\n"
    yield "data: [DONE]\n\n"


async def _whole(reply: Reply, chunks: AsyncIterator[dict[str, Any]]) -> Response:
    async for _ in chunks:
        pass
    return JSONResponse(reply.whole())


async def _unless_it_leaves(request: Request, answer: Awaitable[Response]) -> Response:
    """Once its body is read, all that a client can still send is that it has left."""
    answering, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else Response(status_code=499)
    finally:
        answering.cancel()
        leaving.cancel()


def build_app(admission: Admission, engine: Engine, api_key: str | None) -> FastAPI:
    app, settings = FastAPI(openapi_url=None), admission.settings
    model = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "steerlet"}
    model["guides"] = admission.guides.weights
    mailboxes: set[_Mailbox] = set()

    def under_way() -> int:
        """A client that is slow to send or to read holds no place."""
        return sum(bool(mailbox.unfinished) for mailbox in mailboxes)

    async def check_key(request: Request) -> None:
        given = request.headers.get("authorization", "")
        if api_key and not secrets.compare_digest(given.encode("latin-1"), f"Bearer {api_key}".encode()):
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")

    async def own_mailbox() -> AsyncIterator[_Mailbox]:
        """It lasts until the response has been sent, or its client has left."""
        mailboxes.add(mailbox := _Mailbox(engine))
        try:
            yield mailbox
        finally:
            mailboxes.remove(mailbox)
            mailbox.dropped.set()

    async def complete(request: Request, kind: type[Body], mailbox: _Mailbox) -> Response:
        body = await _read(request, kind, settings)
        if under_way() >= settings.max_queue:
            raise Refusal(429, f"{settings.max_queue} requests are waiting. Try again.", code="rate_limit_exceeded")

        def admit() -> None:
            completions, reply = admission.admit(body)
            mailbox.put(reply)
            for one in completions:
                mailbox.submit(partial(one.write, mailbox.put, body.stream), one.bytes)

        mailbox.submit(admit)
        reply = await mailbox.get()
        if not body.stream:
            return await _unless_it_leaves(request, _whole(reply, _chunks(reply, mailbox)))
        events = _events(reply, _chunks(reply, mailbox), body.stream_options.include_usage)
        return StreamingResponse(events, media_type="text/event-stream")

    v1, own = APIRouter(prefix="/v1", dependencies=[Depends(check_key)]), Depends(own_mailbox)

    @v1.post("/completions")
    async def completions(request: Request, mailbox: _Mailbox = own) -> Response:
        return await complete(request, TextRequest, mailbox)

    @v1.post("/chat/completions")
    async def chat(request: Request, mailbox: _Mailbox = own) -> Response:
        return await complete(request, ChatRequest, mailbox)

    @v1.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @v1.get("/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        if name != settings.name:
            raise Refusal(404, f"The only model here is {settings.name!r}.", "model", "model_not_found")
        return model

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "requests": under_way(), "writing": len(engine.tasks)}

    async def refuse(_: Request, error: Any) -> Response:
        if not isinstance(error, Refusal):
            error = Refusal(getattr(error, "status_code", 400), getattr(error, "detail", "The client left."))
        return JSONResponse(error.body, error.status, {"Connection": "close"} if error.status == 408 else None)

    for kind in (Refusal, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    app.include_router(v1)
    return app
