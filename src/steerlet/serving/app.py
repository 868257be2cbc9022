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
from steerlet.generation.streaming import Piece
from steerlet.serving.admission import Admission
from steerlet.serving.engine import Engine, EngineJob, ShuttingDown
from steerlet.serving.replies import ApiReply, Refusal
from steerlet.serving.requests import Body, ChatRequest, TextRequest
from steerlet.serving.settings import Serving

_CLIENT_LEFT = 499  # nginx's status for it. No one gets it.


async def _uploaded(request: Request, limits: Serving) -> bytearray:
    """A request's bytes, if they are JSON and come within the limits."""
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    # A web page can post any other type to a server on its reader's machine.
    if media_type.strip().lower() != "application/json":
        raise Refusal(415, "Send the body as application/json.")
    announced = int(request.headers.get("content-length", 0))
    data = bytearray()
    try:
        async with asyncio.timeout(limits.max_upload_seconds):
            async for chunk in request.stream():
                data += chunk
                if max(len(data), announced) > limits.max_body_bytes:
                    raise Refusal(413, f"A request may hold {limits.max_body_bytes:,} bytes.")
    except TimeoutError:
        raise Refusal(408, f"A request must arrive within {limits.max_upload_seconds} seconds.") from None
    return data


def _parsed(data: bytearray, kind: type[Body]) -> Body:
    """A route's body, or a refusal that names its first bad field."""
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0])[:100] if first["loc"] else None
        subject = param if param else "The body"
        problem = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        raise Refusal(400, f"{subject}: {problem}.", param) from None


class _Mailbox:
    """What the engine's thread has for one request: its `ApiReply`, then pieces of text, or at any point a `Refusal`.

    Attributes:
        dropped: It is set once no one waits for the request.
        unfinished: The work of its jobs that have not ended.
    """

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.loop = asyncio.get_running_loop()
        self.dropped = Event()
        self.queue: asyncio.Queue[Any] = asyncio.Queue()
        self.unfinished: set[object] = set()

    def put(self, item: ApiReply | Piece | Refusal) -> None:
        """Post an item, from the engine's thread."""
        with suppress(RuntimeError):  # The server has stopped.
            self.loop.call_soon_threadsafe(self.queue.put_nowait, item)

    def submit(self, work: Callable[[], Any], size: int = 0) -> None:
        """Give the engine a job that will take `size` bytes. If it fails, a refusal is posted."""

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
        self.engine.submit(EngineJob(work, end, self.dropped, size))

    async def get(self) -> Any:
        """The next item. A refusal is raised."""
        item = await self.queue.get()
        if isinstance(item, Refusal):
            raise item
        return item


async def _chunks(reply: ApiReply, mailbox: _Mailbox) -> AsyncIterator[dict[str, Any]]:
    for opening in reply.openings():
        yield opening
    while not reply.is_whole:
        yield reply.add(await mailbox.get())


async def _events(reply: ApiReply, chunks: AsyncIterator[dict[str, Any]], with_usage: bool) -> AsyncIterator[str]:
    """A stream's server-sent events. Its status has been sent, so an error is an event too."""
    try:
        async for chunk in chunks:
            if with_usage:
                chunk["usage"] = None
            yield f"data: {json.dumps(chunk)}\n\n"
        if with_usage:
            yield f"data: {json.dumps(reply.usage_chunk())}\n\n"
    except Refusal as refusal:
        yield f"data: {json.dumps(refusal.body)}\n\n"
    yield "data: [DONE]\n\n"


async def _whole(reply: ApiReply, chunks: AsyncIterator[dict[str, Any]]) -> Response:
    async for _ in chunks:
        pass
    return JSONResponse(reply.whole())


async def _unless_it_leaves(request: Request, answer: Awaitable[Response]) -> Response:
    """Wait for the answer, or until the client leaves, which is all that it can send once its body is read."""
    answering = asyncio.ensure_future(answer)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        return answering.result() if answering.done() else Response(status_code=_CLIENT_LEFT)
    finally:
        answering.cancel()
        leaving.cancel()


class _Requests:
    """The open requests of both routes that write text."""

    def __init__(self, admission: Admission, engine: Engine) -> None:
        self.admission = admission
        self.engine = engine
        self.mailboxes: set[_Mailbox] = set()

    @property
    def under_way(self) -> int:
        """How many have work in the engine. A client that is slow to send or to read holds no place."""
        return len([mailbox for mailbox in self.mailboxes if mailbox.unfinished])

    async def open_mailbox(self) -> AsyncIterator[_Mailbox]:
        """A request's mailbox, which lasts until the response has been sent, or its client has left."""
        mailbox = _Mailbox(self.engine)
        self.mailboxes.add(mailbox)
        try:
            yield mailbox
        finally:
            self.mailboxes.remove(mailbox)
            mailbox.dropped.set()

    async def answer(self, request: Request, kind: type[Body], mailbox: _Mailbox) -> Response:
        settings = self.admission.settings
        body = _parsed(await _uploaded(request, settings), kind)
        if self.under_way >= settings.max_queue:
            raise Refusal(429, f"{settings.max_queue} requests are waiting. Try again.", code="rate_limit_exceeded")
        mailbox.submit(partial(self._admit, body, mailbox))
        reply = await mailbox.get()
        chunks = _chunks(reply, mailbox)
        if not body.stream:
            return await _unless_it_leaves(request, _whole(reply, chunks))
        events = _events(reply, chunks, body.stream_options.include_usage)
        return StreamingResponse(events, media_type="text/event-stream")

    def _admit(self, body: Body, mailbox: _Mailbox) -> None:
        """A request's first job, which submits one more for each of its prompts."""
        completions, reply = self.admission.admit(body)
        mailbox.put(reply)
        for completion in completions:
            mailbox.submit(partial(completion.write, mailbox.put, body.stream), completion.bytes)


async def _refuse(_: Request, error: Exception) -> Response:
    """An error, in OpenAI's shape."""
    if isinstance(error, Refusal):
        refusal = error
    elif isinstance(error, HTTPException):
        refusal = Refusal(error.status_code, error.detail)
    else:
        refusal = Refusal(400, "The client left.")
    # After a timeout, the rest of the upload would be taken for the next request.
    headers = {"Connection": "close"} if refusal.status == 408 else None
    return JSONResponse(refusal.body, refusal.status, headers)


def build_app(admission: Admission, engine: Engine, api_key: str | None) -> FastAPI:
    """OpenAI's routes under /v1, which ask for the key if there is one, and /health."""
    requests = _Requests(admission, engine)
    served_name = admission.settings.name
    model = {
        "id": served_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "steerlet",
        "guides": admission.guides.weights,
    }

    async def check_key(request: Request) -> None:
        authorization = request.headers.get("authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(authorization, f"Bearer {api_key}".encode()):
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")

    app = FastAPI(openapi_url=None)
    v1 = APIRouter(prefix="/v1", dependencies=[Depends(check_key)])
    new_mailbox = Depends(requests.open_mailbox)

    @v1.post("/completions")
    async def completions(request: Request, mailbox: _Mailbox = new_mailbox) -> Response:
        return await requests.answer(request, TextRequest, mailbox)

    @v1.post("/chat/completions")
    async def chat(request: Request, mailbox: _Mailbox = new_mailbox) -> Response:
        return await requests.answer(request, ChatRequest, mailbox)

    @v1.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @v1.get("/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        if name != served_name:
            raise Refusal(404, f"The only model here is {served_name!r}.", "model", "model_not_found")
        return model

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "requests": requests.under_way, "writing": len(engine.tasks)}

    for kind in (Refusal, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.include_router(v1)
    return app
