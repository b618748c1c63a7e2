"""Clients that show the wire: statuses, headers and each event. They share no code with the gateway."""

import asyncio
import base64
import itertools
import json
from contextlib import suppress

import aiohttp

MODERN = "2026-07-28"
META = "io.modelcontextprotocol/"
EVERYTHING = {"elicitation": {"form": {}, "url": {}}, "sampling": {"tools": {}}, "roots": {}}


class Answer:
    """An HTTP response. `messages` fills as its events arrive; `await answer` waits for its end."""

    def __init__(self, response, on_request=None):
        self.response, self.status, self.headers = response, response.status, response.headers
        self.is_stream = response.content_type == "text/event-stream"
        self.messages, self.raw = [], b""
        self._on_request = on_request
        self._answering = []
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        with suppress(aiohttp.ClientError):
            if not self.is_stream:
                self.raw = await self.response.read()
                self.messages = [json.loads(self.raw)] if self.raw else []
                return
            pending = b""
            async for chunk in self.response.content.iter_any():
                self.raw += chunk
                *lines, pending = (pending + chunk).split(b"\n")
                for message in (json.loads(line[5:]) for line in lines if line.startswith(b"data:")):
                    self.messages.append(message)
                    if self._on_request and "method" in message and "id" in message:
                        self._answering.append(asyncio.create_task(self._on_request(message)))

    def __await__(self):
        yield from asyncio.shield(self._reading).__await__()
        return self

    @property
    def ended(self):
        return self._reading.done()

    def abort(self):
        self.response.close()
        for task in (self._reading, *self._answering):
            task.cancel()

    def params(self, method):
        return [message["params"] for message in self.messages if message.get("method") == method]

    @property
    def result(self):
        assert "result" in self.messages[-1], self.messages[-1]
        return self.messages[-1]["result"]

    @property
    def error(self):
        assert "error" in self.messages[-1], self.messages[-1]
        return self.messages[-1]["error"]

    @property
    def text(self):
        """Of a tool result that is no error."""
        assert not self.result.get("isError"), self.result
        return self.result["content"][0]["text"]

    @property
    def value(self):
        return json.loads(self.text)

    @property
    def failure(self):
        """The text of a tool result with `isError`."""
        assert self.result.get("isError"), self.result
        return self.result["content"][0]["text"]


class Client:
    def __init__(self, http, urls, token, capabilities, version):
        self.http, self.urls, self.token, self.capabilities = http, urls, token, capabilities
        self.version = version or self.version
        self.ids = itertools.count(1)
        self.requests = 0
        self.questions = []
        self.answerer = None
        """Given a question, returns its answer. May be a coroutine function."""
        self._answers = []

    async def connect(self):
        pass

    async def close(self):
        for answer in self._answers:
            answer.abort()

    async def send(self, body=None, headers=None, method="POST", url=None):
        """Returns as soon as the headers have come. A header that is None is left out."""
        usual = {
            "Authorization": f"Bearer {self.token}",
            "Content-Type": "application/json",
            "Accept": "application/json, text/event-stream",
        }
        merged = usual | self.headers_for(body if isinstance(body, dict) else {}) | (headers or {})
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        self.requests += 1
        response = await self.http.request(
            method,
            url or next(self.urls),
            data=data,
            headers={name: value for name, value in merged.items() if value is not None},
            skip_auto_headers=["Accept", "Content-Type"],
            allow_redirects=False,
        )
        self._answers = [answer for answer in self._answers if not answer.ended]
        self._answers.append(Answer(response, self.on_request))
        return self._answers[-1]

    on_request = None

    def message(self, method, params=None, id=None):
        return {
            "jsonrpc": "2.0",
            "id": next(self.ids) if id is None else id,
            "method": method,
            "params": params or {},
        }

    async def begin(self, method, params=None, headers=None, id=None):
        return await self.send(self.message(method, params, id), headers)

    async def once(self, method, params=None, headers=None, id=None):
        """One request and its whole answer."""
        return await (await self.begin(method, params, headers, id))

    async def rpc(self, method, params=None, headers=None):
        """As `once`, but questions are answered, in whichever way the era has."""
        return await self.once(method, params, headers)

    async def call(self, name, arguments=None, headers=None, **params):
        return await self.rpc("tools/call", {"name": name, "arguments": arguments or {}, **params}, headers)

    async def names(self, kind="tools"):
        return [item.get("uri") or item["name"] for item in (await self.rpc(f"{kind}/list")).result[kind]]

    async def answer(self, question):
        self.questions.append(question)
        answer = self.answerer(question)
        return await answer if asyncio.iscoroutine(answer) else answer


class ModernClient(Client):
    era, version, log_level = "modern", MODERN, None

    def message(self, method, params=None, id=None):
        meta = {META + "protocolVersion": self.version, META + "clientCapabilities": self.capabilities}
        if self.log_level:
            meta[META + "logLevel"] = self.log_level
        params = params or {}
        return super().message(method, params | {"_meta": meta | params.get("_meta", {})}, id)

    def headers_for(self, body):
        params = body.get("params") if isinstance(body.get("params"), dict) else {}
        name = params.get("name") or params.get("uri") or params.get("taskId")
        if isinstance(name, str) and not (name.isascii() and name.isprintable()):
            name = f"=?base64?{base64.b64encode(name.encode()).decode()}?="
        return {
            "MCP-Protocol-Version": self.version,
            "Mcp-Method": body.get("method"),
            "Mcp-Name": name and str(name),
        }

    async def rpc(self, method, params=None, headers=None):
        answer = await self.once(method, params, headers)
        while self.answerer and answer.messages[-1].get("result", {}).get("resultType") == "input_required":
            asked = answer.result.get("inputRequests", {})
            answers = {key: await self.answer(question) for key, question in asked.items()}
            retry = params | {"inputResponses": answers, "requestState": answer.result["requestState"]}
            answer = await self.once(method, retry, headers)
        return answer

    async def set_log_level(self, level):
        self.log_level = level

    async def listen(self, *uris):
        wanted = {f"{kind}ListChanged": True for kind in ("tools", "prompts", "resources")}
        stream = await self.begin(
            "subscriptions/listen", {"notifications": wanted | {"resourceSubscriptions": uris}}
        )
        while not stream.messages and not stream.ended:
            await asyncio.sleep(0.01)
        return stream


class LegacyClient(Client):
    era, version, session = "legacy", "2025-11-25", None

    async def connect(self):
        info = {"name": "test", "version": "1"}
        params = {"protocolVersion": self.version, "capabilities": self.capabilities, "clientInfo": info}
        greeting = await self.once("initialize", params)
        self.greeting, self.session = greeting.result, greeting.headers["Mcp-Session-Id"]
        await self.notify("notifications/initialized")

    def headers_for(self, body):
        return {"Mcp-Session-Id": self.session, "MCP-Protocol-Version": self.session and self.version}

    async def notify(self, method, params=None):
        return await (await self.send({"jsonrpc": "2.0", "method": method, "params": params or {}}))

    async def on_request(self, message):
        if self.answerer:
            answer = await self.answer(message)
            reply = answer if "error" in answer else {"result": answer}
            await (await self.send({"jsonrpc": "2.0", "id": message["id"], **reply}))

    async def set_log_level(self, level):
        assert (await self.rpc("logging/setLevel", {"level": level})).result == {}

    async def listen(self, *uris):
        stream = await self.send(method="GET")
        for uri in uris:
            await self.rpc("resources/subscribe", {"uri": uri})
        return stream
