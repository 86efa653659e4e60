"""An OpenAI-style server on the demo model, for this machine only. Run it as `python -m examples.server`."""

import argparse
import asyncio
import contextlib
import json
import secrets
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable

import jax
import prometheus_client
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

import jaxsample as js
from examples.engine import Engine
from examples.metrics import PoolCollector
from examples.openai_format import OutputError, Reply
from examples.tool_format import DEFAULT_FORMAT
from jaxsample.demo import load_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
parser.add_argument("--slots", type=int, default=8, help="how many outputs run at once")
parser.add_argument(
    "--max-model-len", type=int, default=512, help="the most tokens of a prompt and its output"
)
parser.add_argument("--methods", nargs="+", default=[], help="decoding methods to offer, such as dry and xtc")
parser.add_argument("--tool-format", default=DEFAULT_FORMAT, help="how the model writes a call")
flags = parser.parse_args()
js.SamplingParams.from_request({}, tool_format=flags.tool_format)  # A faulty format is no client's fault.

model = load_model(flags.model)
length = min(flags.max_model_len, model.sampler_config.max_model_len)
config = model.sampler_config.clone(max_model_len=length, max_n=64, pin={"all", *flags.methods})
engine = Engine(model, config, flags.slots, jax.random.key(secrets.randbits(31)))
pool, has_work, app = engine.pool, threading.Event(), FastAPI()
receivers: dict[str, Callable[[js.RequestOutput], object]] = {}  # By request id.
prometheus_client.REGISTRY.register(PoolCollector(pool))


def send(result: js.RequestOutput | None) -> None:
    if result is not None and (receive := receivers.get(result.request_id)):
        receive(result)


def patiently(call: Callable[[], js.RequestOutput | None]) -> js.RequestOutput | None:
    """Calls the pool, which refuses all work in the moment between a failed step and its recovery."""
    for _ in range(100):
        with contextlib.suppress(RuntimeError):
            return call()
        time.sleep(0.01)
    return call()


@app.exception_handler(js.ParameterError)
def refuse(request: Request, error: js.ParameterError) -> Response:
    key = error.parameter
    if key in ("prompt_ids", "text"):  # The library's names for what the client knows by another.
        key = "messages" if "chat" in request.url.path else "prompt"
    message = str(error).replace(error.parameter, key, 1)
    fields = {"message": message, "type": "invalid_request_error", "param": key, "code": None}
    return JSONResponse({"error": fields}, 400)


@app.exception_handler(OutputError)
def report(request: Request, error: OutputError) -> Response:
    return JSONResponse(error.as_json(), 500)


@app.get("/health")
def health() -> dict[str, int]:
    return {"unfinished_requests": pool.num_unfinished}


@app.get("/metrics")
def metrics() -> Response:
    return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)


@app.get("/v1/models")
def models() -> dict[str, object]:
    return {
        "object": "list",
        "data": [{"id": flags.model, "object": "model", "created": 0, "owned_by": "you"}],
    }


@app.post("/v1/completions")
@app.post("/v1/chat/completions")
async def complete(request: Request) -> Response:
    name, loop, results = secrets.token_hex(12), asyncio.get_running_loop(), asyncio.Queue()
    # Tokenizing a prompt and compiling a grammar take a while, so they stay off the event loop.
    is_chat = "chat" in request.url.path
    body = await request.body()
    reply = await asyncio.to_thread(Reply, body, is_chat, model.tokenizer, length, flags.tool_format)
    receivers[name] = lambda result: loop.call_soon_threadsafe(results.put_nowait, result)

    def close(_: asyncio.Task) -> None:
        send(patiently(lambda: pool.abort(name)))
        del receivers[name]

    try:
        await asyncio.to_thread(
            patiently, lambda: pool.add(name, reply.params, reply.prompt_ids, prompt=reply.prompt)
        )
    finally:
        # After the body, the next message says that the response is over or that the client has gone.
        request.state.watcher = asyncio.create_task(request.receive())
        request.state.watcher.add_done_callback(close)
    has_work.set()
    head = {"id": name, "created": int(time.time()), "model": flags.model}
    if not reply.is_streamed:
        return JSONResponse(head | reply.format(await results.get()))

    async def events() -> AsyncIterator[str]:
        try:
            while not reply.is_finished:
                for chunk in reply.chunks(await results.get()):
                    yield f"data: {json.dumps(head | chunk)}\n\n"
        except OutputError as error:
            yield f"data: {json.dumps(error.as_json())}\n\n"
        yield "data: [DONE]\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


pool.warm_up()
listener = socket.create_server(("127.0.0.1", flags.port))
server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
threading.Thread(target=server.run, args=([listener],), daemon=True).start()
print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}/v1", flush=True)
while has_work.wait():
    has_work.clear()
    for result in engine.run():
        send(result)
