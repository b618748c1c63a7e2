"""A backend of one era that does as its caller says, misbehaviour included, and keeps a journal.

scripted.py FOLDER [PORT]: FOLDER holds script.json. With a port it serves /http and /sse, else stdio.
"""

import asyncio
import contextlib
import itertools
import json
import os
import sys
import time
import uuid

FOLDER = sys.argv[1]
with open(f"{FOLDER}/script.json") as script_file:
    SCRIPT = json.load(script_file)
MODERN, QUIRKS = SCRIPT["era"] == "modern", SCRIPT["quirks"]
META = "io.modelcontextprotocol/"
JOURNAL = os.open(f"{FOLDER}/journal.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

TOOLS = {}
definitions = list(SCRIPT["tools"])
resources = [
    {"uri": f"test://{name}", "name": name} for name in QUIRKS.get("resources", ["public", "secret"])
]
question_ids = itertools.count(1)
sessions, listeners, tasks, pages_served = {}, [], {}, {}
jotting = asyncio.Lock()


def note(**entry):
    if not QUIRKS.get("no_journal"):
        os.write(JOURNAL, json.dumps(entry | {"pid": os.getpid()}).encode() + b"\n")


class Error(Exception):
    pass


class Interim(Exception):
    """Ends a modern call with this result."""


class Session:
    def __init__(self, send=None):
        self.send, self.ready = send, False
        self.subscriptions, self.running, self.waiting = set(), {}, {}


class Call:
    def __init__(self, message, session, send, headers):
        self.id, self.params = message["id"], message.get("params", {})
        self.session, self.send, self.headers = session, send, headers

    def notify(self, method, **params):
        self.send({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params})

    async def ask(self, question):
        asked = f"q{next(question_ids)}"
        self.session.waiting[asked] = asyncio.get_running_loop().create_future()
        self.send({"jsonrpc": "2.0", "id": asked, **question})
        return await self.session.waiting[asked]


def broadcast(method, wanted, **params):
    for call in listeners:
        filters = call.params["notifications"]
        if filters.get(wanted) is True or params.get("uri", params.get("taskId")) in (
            filters.get(wanted) or ()
        ):
            call.notify(method, **params, _meta={META + "subscriptionId": call.id})
    for session in sessions.values():
        if session.send and ("uri" not in params or params["uri"] in session.subscriptions):
            session.send({"jsonrpc": "2.0", "method": f"notifications/{method}", "params": params})


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def tool(function):
    TOOLS[function.__name__] = function
    definitions.append({"name": function.__name__, "inputSchema": {"type": "object"}})
    return function


@tool
async def echo(call, **arguments):
    return text(arguments)


@tool
async def reply(call, result):
    return result


@tool
async def fail(call, error):
    raise Error(error)


@tool
async def whoami(call):
    session = next((key for key, each in sessions.items() if each is call.session), None)
    return text({"pid": os.getpid(), "session": session, "env": dict(os.environ), "headers": call.headers})


@tool
async def sleep(call, seconds, mark="done", steps=0):
    for step in range(steps):
        call.notify(
            "progress", progressToken=call.params["_meta"]["progressToken"], progress=step, message=mark
        )
    await asyncio.sleep(seconds)
    return text(mark)


@tool
async def work(call, seconds):
    """Reports progress ten times a second."""
    for step in range(int(seconds * 10)):
        call.notify("progress", progressToken=call.params["_meta"]["progressToken"], progress=step)
        await asyncio.sleep(0.1)
    return text("done")


@tool
async def jot(call, mark, seconds=0, question=None, target=None):
    """Reads $DATA/notes, adds the mark and writes it back, so a second writer would lose marks."""
    if question:
        await ask(call, [[question]])
    notes = f"{os.environ['DATA']}/notes"
    async with jotting:
        with open(notes, "a+") as file:
            file.seek(0)
            before = file.read()
        await asyncio.sleep(seconds)
        with open(f"{notes}.{os.getpid()}", "w") as file:
            file.write(f"{before}{mark}\n")
        os.replace(file.name, notes)
    return text(mark)


@tool
async def crash(call):
    os._exit(3)


@tool
async def big(call, size, letter="x"):
    return text(letter * size)


@tool
async def emit(call, messages, times=1, wait=0):
    """Sends messages as they are. Over stdio a string is written as it is, with ID for the call's id."""
    for _ in range(times):
        for message in messages:
            call.send(message.replace("ID", json.dumps(call.id)) if isinstance(message, str) else message)
    await asyncio.sleep(wait)
    return text("emitted")


@tool
async def ask(call, rounds, insist=False, wait=0):
    """Each round is a list of questions that are asked together. Returns all the answers."""
    if MODERN:
        answers = json.loads(call.params.get("requestState", "[]"))
        given = call.params.get("inputResponses", {})
        keys = [f"key{n}" for n in range(len(rounds[len(answers)]))]
        if all(key in given for key in keys):
            answers.append([given[key] for key in keys])
        if len(answers) < len(rounds):
            asked = {f"key{n}": question for n, question in enumerate(rounds[len(answers)])}
            raise Interim(
                {"resultType": "input_required", "inputRequests": asked, "requestState": json.dumps(answers)}
            )
    else:
        answers = [await asyncio.gather(*map(call.ask, questions)) for questions in rounds]
    await asyncio.sleep(wait)
    return text(answers) | {"isError": insist and any("code" in one for each in answers for one in each)}


@tool
async def add_tool(call, name):
    definitions.append({"name": name, "inputSchema": {"type": "object"}})
    broadcast("tools/list_changed", "toolsListChanged")
    return text("added")


@tool
async def add_resource(call, uri):
    resources.append({"uri": uri, "name": "new"})
    return text("added")


@tool
async def update(call, uri, times=1, padding=0):
    for _ in range(times):
        broadcast(
            "resources/updated",
            "resourceSubscriptions",
            uri=uri,
            **({"padding": "x" * padding} if padding else {}),
        )
        await asyncio.sleep(0)
    return text("updated")


@tool
async def babble(call, size):
    """One line with no end in sight."""
    for _ in range(size // 2**20):
        os.write(1, b"x" * 2**20)
    call.send("")
    return text("babbled")


@tool
async def block(call, seconds):
    call.notify("progress", progressToken=call.params["_meta"]["progressToken"], progress=0)
    time.sleep(seconds)
    return text("unblocked")


@tool
async def forget(call):
    sessions.clear()
    return text("forgotten")


@tool
async def begin_task(call, status):
    task = {"taskId": f"task{len(tasks)}", "createdAt": "2026-01-01T00:00:00Z", "ttlMs": None}
    tasks[task["taskId"]] = task | status
    raise Interim(task | {"resultType": "task", "status": "working"})


async def dial(call, port):
    """Connects to a port on loopback. It is listed only if the script's `tools` have it."""
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", port)
    except PermissionError:
        return text("not allowed")
    writer.close()
    return text("connected")


TOOLS["dial"] = dial


def listed(kind, items, params):
    if QUIRKS.get("endless_pages"):
        return {kind: [], "nextCursor": uuid.uuid4().hex}
    if kind in QUIRKS.get("pages", {}):  # Each request gets the next, until one with no cursor starts again.
        pages_served[kind] = pages_served[kind] + 1 if "cursor" in params else 0
        pages = QUIRKS["pages"][kind]
        page = pages[min(pages_served[kind], len(pages) - 1)]
        if "code" in page:
            raise Error(page)
        return page
    start, size = int(params.get("cursor", 0)), QUIRKS.get("page_size", 10**6)
    more = {"nextCursor": str(start + size)} if start + size < len(items) else {}
    return {kind: items[start : start + size]} | more | QUIRKS.get("list_fields", {})


async def serve(method, call):
    params = call.params
    if method in QUIRKS.get("hang_on", ()):
        await asyncio.Future()
    if method in QUIRKS.get("exit_on", ()):
        os._exit(1)
    greeting = {
        "capabilities": {
            "tools": {"listChanged": True},
            "prompts": {},
            "resources": {"subscribe": True},
            "completions": {},
            "logging": {},
        }
        | QUIRKS.get("capabilities", {}),
        "instructions": QUIRKS.get("instructions", ""),
    }
    if method == "initialize" and not MODERN and not call.session.ready:
        call.session.ready = True
        version = QUIRKS.get("version", params["protocolVersion"])
        return greeting | {"protocolVersion": version, "serverInfo": {"name": "scripted", "version": "1"}}
    if (META + "protocolVersion" in params.get("_meta", {})) != MODERN or not (MODERN or call.session.ready):
        raise Error({"code": -32600, "message": "Wrong era"})
    match method:
        case "server/discover" if MODERN:
            return greeting | {"supportedVersions": ["2026-07-28"]}
        case "tools/list":
            return listed("tools", definitions, params)
        case "prompts/list":
            return listed("prompts", [{"name": "greet"}, {"name": "hidden"}], params)
        case "resources/list" if "churn" in QUIRKS:
            changed = [each | {"title": uuid.uuid4().hex * QUIRKS["churn"]} for each in resources]
            return listed("resources", changed, params)
        case "resources/list":
            return listed("resources", resources, params)
        case "resources/templates/list":
            template = QUIRKS.get("template", "test://item/{id}")
            return listed("resourceTemplates", [{"uriTemplate": template, "name": "item"}], params)
        case "tools/call":
            return await TOOLS.get(params["name"], echo)(call, **params.get("arguments", {}))
        case "prompts/get":
            return {"messages": [{"role": "user", "content": text(params.get("arguments"))["content"][0]}]}
        case "resources/read" if "missing" in params["uri"]:
            raise Error({"code": -32602 if MODERN else -32002, "message": "Resource not found"})
        case "resources/read":
            return {"contents": [{"uri": params["uri"], "text": FOLDER}]} | QUIRKS.get("list_fields", {})
        case "completion/complete":
            return {"completion": {"values": [json.dumps(params["ref"])]}}
        case "logging/setLevel" if not MODERN:
            return {}
        case "resources/subscribe" | "resources/unsubscribe" if not MODERN:
            (call.session.subscriptions.discard if "un" in method else call.session.subscriptions.add)(
                params["uri"]
            )
            await asyncio.sleep(QUIRKS.get("subscribe_delay", 0))
            return {}
        case "subscriptions/listen" if MODERN:
            tag = {META + "subscriptionId": call.id}
            call.notify("subscriptions/acknowledged", notifications=params["notifications"], _meta=tag)
            listeners.append(call)
            try:
                await asyncio.Future()
            finally:
                listeners.remove(call)
        case "tasks/get":
            return tasks[params["taskId"]]
        case "tasks/update" | "tasks/cancel":
            broadcast("tasks", "taskIds", **tasks[params["taskId"]])
            return {}
    raise Error({"code": -32601, "message": "Method not found"})


async def handle(message, session, send, headers=None):
    note(message=message, headers=headers)
    if "method" not in message:
        if waiting := session.waiting.pop(message["id"], None):
            with contextlib.suppress(asyncio.InvalidStateError):
                waiting.set_result(message.get("result", message.get("error")))
    elif message["method"] == "notifications/cancelled":
        if running := session.running.get(message["params"]["requestId"]):
            running.cancel()
    elif "id" in message:
        session.running[message["id"]] = asyncio.current_task()
        try:
            result = await serve(message["method"], Call(message, session, send, headers))
            outcome = {"result": {"resultType": "complete"} | result if MODERN else result}
        except Interim as interim:
            outcome = {"result": interim.args[0]}
        except Error as error:
            outcome = {"error": error.args[0]}
        except asyncio.CancelledError:
            return note(event="cancelled" if message["method"] == "tools/call" else "unlistened")
        finally:
            session.running.pop(message["id"], None)
        send({**outcome, "jsonrpc": "2.0", "id": message["id"]})
    return None


async def over_stdio():
    def send(message):
        data = (
            message if isinstance(message, str) else json.dumps(message, ensure_ascii=False)
        ).encode() + b"\n"
        piece = QUIRKS.get("write_size", len(data))
        for start in range(0, len(data), piece):
            sys.stdout.buffer.write(data[start : start + piece])
            sys.stdout.buffer.flush()

    if QUIRKS.get("noisy"):
        print('Welcome!\n\n{"level": "info", "id": 1}\n[1, 2]\n{broken', flush=True)
        print("private" * 150_000, end="", file=sys.stderr, flush=True)
    session = sessions["stdio"] = Session(send)
    reader, handling = asyncio.StreamReader(limit=2**30), set()
    await asyncio.get_running_loop().connect_read_pipe(
        lambda: asyncio.StreamReaderProtocol(reader), sys.stdin
    )
    while (line := await reader.readline()).endswith(b"\n"):
        handling.add(task := asyncio.create_task(handle(json.loads(line), session, send)))
        task.add_done_callback(handling.discard)
    os._exit(0)


def over_http(port):
    from aiohttp import web

    resumable, handling = {}, set()
    newline = "\r\n" if QUIRKS.get("crlf") else "\n"

    async def stream(request, queue, headers=None, first="id: 0\ndata:\n\n"):
        response = web.StreamResponse(
            headers={"Content-Type": "text/event-stream; charset=utf-8"} | (headers or {})
        )
        await response.prepare(request)
        await response.write(first.replace("\n", newline).encode())
        while queue and (message := await queue.get()) is not None:
            data = message if isinstance(message, str) else json.dumps(message)
            await response.write(f"event: message{newline}data: {data}{newline}{newline}".encode())
        return response

    async def post(request):
        message, headers = await request.json(), dict(request.headers)
        extra, method = {"Set-Cookie": "user=someone"}, message.get("method")
        if raw := QUIRKS.get("raw", {}).get(method):
            note(message=message, headers=headers)
            if "times" in raw:
                response = web.StreamResponse(headers=raw["headers"])
                await response.prepare(request)
                for _ in range(raw["times"]):
                    await response.write(raw["body"].encode("latin-1"))
                return response
            return web.Response(status=raw["status"], body=raw["body"].encode(), headers=raw.get("headers"))
        if method == "initialize" and not MODERN:
            extra["Mcp-Session-Id"] = headers["Mcp-Session-Id"] = uuid.uuid4().hex
            sessions[extra["Mcp-Session-Id"]] = Session()
        session = Session() if MODERN else sessions.get(headers.get("Mcp-Session-Id"))
        if session is None:
            return web.Response(status=QUIRKS.get("forgotten", 404) if "Mcp-Session-Id" in headers else 400)
        queue = asyncio.Queue()
        handling.add(task := asyncio.create_task(handle(message, session, queue.put_nowait, headers)))
        task.add_done_callback(lambda _: (handling.discard(task), queue.put_nowait(None)))
        if not method or "id" not in message:
            await task
            return web.Response(status=202)
        try:
            if QUIRKS.get("json") and method != "subscriptions/listen":
                return web.json_response(await queue.get(), headers=extra)
            if QUIRKS.get("close_early") and method == "tools/call":
                resumable[event := uuid.uuid4().hex] = queue
                return await stream(request, None, extra, f"id: {event}\nretry: 50\ndata:\n\n")
            return await stream(request, queue, extra, ": open\n\n" if MODERN else "id: 0\ndata:\n\n")
        finally:
            if MODERN:
                task.cancel()

    async def get(request):
        if request.headers.get("Last-Event-ID") in resumable:
            return await stream(request, resumable.pop(request.headers["Last-Event-ID"]))
        if request.headers.get("Mcp-Session-Id") not in sessions:
            return web.Response(status=405 if MODERN else 404)
        queue = asyncio.Queue()
        sessions[request.headers["Mcp-Session-Id"]].send = queue.put_nowait
        return await stream(request, queue)

    async def delete(request):
        note(event="deleted")
        sessions.pop(request.headers.get("Mcp-Session-Id"), None)
        return web.Response(status=204)

    async def old_get(request):
        queue, name = asyncio.Queue(), uuid.uuid4().hex
        sessions[name] = Session(queue.put_nowait)
        endpoint = QUIRKS.get("endpoint", f"/messages?session={name}")
        return await stream(request, queue, first=f"event: endpoint\ndata: {endpoint}\n\n")

    async def old_post(request):
        session = sessions[request.query["session"]]
        handling.add(
            asyncio.create_task(handle(await request.json(), session, session.send, dict(request.headers)))
        )
        return web.Response(status=202)

    app = web.Application(client_max_size=2**30)
    app.add_routes([web.post("/http", post), web.get("/http", get), web.delete("/http", delete)])
    app.add_routes([web.get("/sse", old_get), web.post("/messages", old_post)])
    web.run_app(app, host="127.0.0.1", port=port, print=None, handler_cancellation=True, access_log=None)


note(event="started")
time.sleep(QUIRKS.get("start_delay", 0))
if QUIRKS.get("die_at_start"):
    sys.exit(1)
if len(sys.argv) > 2:
    over_http(int(sys.argv[2]))
else:
    asyncio.run(over_stdio())
