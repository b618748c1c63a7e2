"""The official clients, behind one call: each makes the same requests and tells what it saw.

`steps` maps a name to a method and its parameters. What was seen is as it stood on the wire: each
step's result by that name, each kind of question asked, the progress reported, and the revision agreed.
"""

import asyncio
import json
import os
import tempfile
from asyncio.subprocess import DEVNULL, PIPE
from functools import partial
from pathlib import Path

import httpx2
import mcp
from mcp import types
from mcp.client.streamable_http import streamable_http_client

NODE_FOLDER = Path(__file__).parents[1] / "node"
LEGACY, MODERN = "2025-11-25", "2026-07-28"

ANSWERS = {
    "elicitation/create": {"action": "accept", "content": {"name": "Ada"}},
    "sampling/createMessage": {
        "role": "assistant",
        "model": "m",
        "content": {"type": "text", "text": "Blue."},
    },
}


async def python_client(revision, url, token, steps):
    seen = {"results": {}, "questions": {}, "progress": []}

    def plain(model):
        return model.model_dump(mode="json", by_alias=True, exclude_none=True)

    async def answer(method, kind, _context, params):
        seen["questions"][method] = plain(params)
        return kind.model_validate(ANSWERS[method])

    async def note_progress(progress, total, _message):
        if total:
            seen["progress"].append([progress, total])

    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=None) as http,
        mcp.Client(
            streamable_http_client(url, http_client=http),
            mode="auto" if revision == MODERN else "legacy",
            elicitation_callback=partial(answer, "elicitation/create", types.ElicitResult),
            sampling_callback=partial(answer, "sampling/createMessage", types.CreateMessageResult),
        ) as client,
    ):
        send = {
            "tools/list": client.list_tools,
            "tools/call": partial(client.call_tool, progress_callback=note_progress),
            "resources/list": client.list_resources,
            "resources/templates/list": client.list_resource_templates,
            "resources/read": client.read_resource,
            "prompts/list": client.list_prompts,
            "prompts/get": client.get_prompt,
            "completion/complete": client.complete,
        }
        seen["revision"] = client.protocol_version
        for name, (method, params) in steps.items():
            seen["results"][name] = plain(await send[method](**params))
    return seen


async def typescript_client(sdk, revision, url, token, steps):
    script = json.dumps({"steps": steps, "answers": ANSWERS})
    return await _node(NODE_FOLDER / "fixtures/client.mjs", sdk, revision, url, token, script)


async def inspector(revision, url, token, steps):
    """Makes one request a run. It has no completion or progress, and answers no question."""
    results = {}
    for name, (method, params) in steps.items():
        options = ["--method", method, "--protocol-era", "modern" if revision == MODERN else "legacy"]
        if method == "tools/call":
            options += ["--tool-name", params["name"], "--tool-args-json", json.dumps(params["arguments"])]
        elif method == "prompts/get":
            pairs = map("=".join, params["arguments"].items())
            options += ["--prompt-name", params["name"], "--prompt-args", *pairs]
        elif method == "resources/read":
            options += ["--uri", params["uri"]]
        program = NODE_FOLDER / "node_modules/.bin/mcp-inspector"
        results[name] = await _node(
            program, "--cli", url, "--header", f"Authorization: Bearer {token}", *options
        )
    return {"results": results}


async def _node(*arguments):
    # The Inspector keeps files in its user's home.
    with tempfile.TemporaryDirectory() as home:
        process = await asyncio.create_subprocess_exec(
            "node", *arguments, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=os.environ | {"HOME": home}
        )
        output, errors = await process.communicate()
    assert process.returncode == 0, (output + errors).decode()
    return json.loads(output)


SDK_CLIENTS = {
    "python-legacy": (python_client, LEGACY),
    "python-modern": (python_client, MODERN),
    "typescript-1-legacy": (partial(typescript_client, "1"), LEGACY),
    "typescript-2-legacy": (partial(typescript_client, "2"), LEGACY),
    "typescript-2-modern": (partial(typescript_client, "2"), MODERN),
}
