"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from steerlet.generation.streaming import Piece
from steerlet.serving.admission import Admission
from steerlet.serving.engine import Engine, PendingRequest
from steerlet.serving.replies import Refusal, Reply
from steerlet.serving.requests import ChatRequest, TextRequest

Body = TextRequest | ChatRequest


async def _read(request: Request, kind: type[Body], most: int) -> Body:
    # A web page can post any other type to a server on its reader's machine.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send the body as application/json.")
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if max(len(data), int(request.headers.get("content-length", 0))) > most:
            raise Refusal(413, f"A request may hold {most:,} bytes.")
    try:
        return kind.model_validate_json(data)
    except ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0])[:100] if first["loc"] else None
        problem = "This server does not support it" if first["type"] == "extra_forbidden" else first["msg"]
        raise Refusal(400, f"{param or 'The body'}: {problem}.", param) from None


async def _chunks(reply: Reply, waiting: asyncio.Queue[Piece | Exception]) -> AsyncIterator[dict[str, Any]]:
    for opening in reply.openings():
        yield opening
    while not reply.is_whole:
        if isinstance(piece := await waiting.get(), Exception):
            raise Refusal(500, "Generation failed. The server's log says why.")
        yield reply.add(piece)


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
    under_way: set[object] = set()

    async def check_key(request: Request) -> None:
        given = request.headers.get("authorization", "")
        if api_key and not secrets.compare_digest(given.encode("latin-1"), f"Bearer {api_key}".encode()):
            raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")

    async def held_place() -> AsyncIterator[list[PendingRequest]]:
        """It lasts until the response has been sent, or its client has left."""
        if len(under_way) >= settings.max_queue:
            raise Refusal(429, f"{settings.max_queue} requests are waiting. Try again.", code="rate_limit_exceeded")
        under_way.add(place := object())
        orders: list[PendingRequest] = []
        try:
            yield orders
        finally:
            under_way.remove(place)
            for pending in orders:
                pending.dropped.set()

    async def complete(request: Request, kind: type[Body], orders: list[PendingRequest]) -> Response:
        body = await _read(request, kind, settings.max_body_bytes)
        generator, prompts, reply = await run_in_threadpool(admission.admit, body)
        loop, waiting = asyncio.get_running_loop(), asyncio.Queue[Piece | Exception]()

        def emit(piece: Piece | Exception) -> None:
            with suppress(RuntimeError):  # The server has stopped.
                loop.call_soon_threadsafe(waiting.put_nowait, piece)

        orders.append(PendingRequest(generator, prompts, emit))
        engine.submit(orders[0])
        if not body.stream:
            return await _unless_it_leaves(request, _whole(reply, _chunks(reply, waiting)))
        events = _events(reply, _chunks(reply, waiting), body.stream_options.include_usage)
        return StreamingResponse(events, media_type="text/event-stream")

    v1, place = APIRouter(prefix="/v1", dependencies=[Depends(check_key)]), Depends(held_place)

    @v1.post("/completions")
    async def completions(request: Request, orders: list[PendingRequest] = place) -> Response:
        return await complete(request, TextRequest, orders)

    @v1.post("/chat/completions")
    async def chat(request: Request, orders: list[PendingRequest] = place) -> Response:
        return await complete(request, ChatRequest, orders)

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
        return {"status": "ok", "requests": len(under_way), "writing": len(engine.writing)}

    async def refuse(_: Request, error: Any) -> Response:
        if not isinstance(error, Refusal):
            error = Refusal(getattr(error, "status_code", 400), getattr(error, "detail", "The client left."))
        return JSONResponse(error.body, error.status)

    for kind in (Refusal, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, refuse)
    app.include_router(v1)
    return app
