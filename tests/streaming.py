"""A loopback server that streams answers as an OpenAI-compatible one does, with known delays and planted faults."""

import asyncio
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from aiohttp import web

TEMPLATE_TOKENS = 30
BACKLOG = 1024


def event(payload):
    return f"data: {json.dumps(payload)}\n\n".encode()


@dataclass
class Mock:
    """Its tokenizer makes one token of a word. A prompt that is the name of a fault gets that fault."""

    ttft_s: float = 0.0
    gap_s: float = 0.0
    tokens_per_chunk: int = 1
    reasoning_chunks: int = 0
    context: int = 1 << 20  # beyond which it cuts a prompt without a word, as Ollama does
    gathers: int = 0  # It answers nobody until so many streams are open.
    fails_every: int = 0
    fault: str = ""  # that every prompt gets
    buffers: bool = False  # It holds an answer back until it is whole, as a proxy may.
    has_usage: bool = True  # in its streams; llama_cpp.server has it only in answers that are not streamed
    ending: str = "length"  # of a stream without usage
    key: str = ""  # that it wants for an answer, but not for its list of models
    url: str = ""
    keys: list = field(default_factory=list)  # the Authorization header of each request
    bodies: list = field(default_factory=list)
    gathered: asyncio.Event = field(default_factory=asyncio.Event)

    async def models(self, request):
        self.keys.append(request.headers.get("Authorization"))
        return web.json_response({"data": [{"id": "mock"}]})

    async def chat(self, request):
        loop = asyncio.get_running_loop()
        began = loop.time()
        key = request.headers.get("Authorization")
        self.keys.append(key)
        if self.key and key != f"Bearer {self.key}":
            return web.json_response({"error": "no key"}, status=401)
        body = await request.json()
        self.bodies.append(body)
        text = body["messages"][-1]["content"]
        prompt = self.fault or text
        tokens = min(3, body["max_tokens"]) if prompt in ("abort", "give up") else body["max_tokens"]
        if prompt == "refuse" or (self.fails_every and len(self.bodies) % self.fails_every == 0):
            return web.json_response({"error": {"message": "too busy"}}, status=429)
        if prompt == "echo the key":
            return web.json_response({"detail": f"bad key {(key or '').removeprefix('Bearer ')}"}, status=401)
        usage = {
            "prompt_tokens": min(self.context, TEMPLATE_TOKENS + len(text.split())),
            "completion_tokens": tokens,
        }
        if not body["stream"]:
            return web.json_response({} if prompt == "count nothing" else {"usage": usage})
        if len(self.bodies) >= self.gathers:
            self.gathered.set()
        await self.gathered.wait()
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b": a comment\n\n" + event({"choices": [{"delta": {"role": "assistant", "content": ""}}]}))
        if prompt == "hang":
            await asyncio.Event().wait()
        held = b""
        for number in range(-(-tokens // self.tokens_per_chunk)):
            await asyncio.sleep(began + self.ttft_s + number * self.gap_s - loop.time())
            kind = "reasoning_content" if number < self.reasoning_chunks else "content"
            held += event({"choices": [{"delta": {kind: "" if prompt == "hide" else "word " * self.tokens_per_chunk}}]})
            if not self.buffers:
                await response.write(held)
                held = b""
        await response.write(held)
        if prompt == "break":
            request.transport.abort()
            return response
        if not self.has_usage:
            await response.write(
                event({"choices": [{"delta": {}, "finish_reason": self.ending}]}) + b"data: [DONE]\n\n"
            )
            return response
        finish = event({"choices": [{"delta": {}, "finish_reason": "length"}]})
        endings = {
            "stop early": b"",
            "garble": b"data: <html>\n\n",
            "fail late": event({"error": {"message": "out of memory"}}),
            "count nothing": finish,
            "abort": event({"choices": [{"delta": {}, "finish_reason": "abort"}], "usage": usage}),
            "give up": event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n",
        }
        await response.write(endings.get(prompt, finish + event({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"))
        return response


@contextmanager
def mock_server(**settings):
    """Runs a `Mock` on a thread of its own."""
    mock = Mock(**settings)
    app = web.Application()
    app.add_routes([web.get("/v1/models", mock.models), web.post("/v1/chat/completions", mock.chat)])
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0, backlog=BACKLOG).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield mock
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.run_until_complete(runner.cleanup())
        loop.close()
