"""The first command that a new user types, and the clients that they then point at it."""

import asyncio
import re
import subprocess

from tests.peers.clients import LEGACY, NODE_FOLDER, SDK_CLIENTS, inspector
from tests.support.gateway import COMMAND
from tests.support.waiting import eventually

STEPS = {"echo": ("tools/call", {"name": "echo", "arguments": {"message": "hi"}})}


async def test_every_client_can_use_the_url_and_token_that_dev_prints(tmp_path):
    output = tmp_path / "output.txt"
    command = [COMMAND, "dev", "--port", "0", "--", "npx", "-y", "@modelcontextprotocol/server-everything"]
    # In this folder npx finds the package installed, so nothing is downloaded.
    with output.open("w") as file:
        process = subprocess.Popen(command, cwd=NODE_FOLDER, stdout=file, stderr=file)

    def greeting():
        assert process.poll() is None, output.read_text()
        return re.search(r"^URL: +(\S+)\nToken: +(\S+)\n", output.read_text(), re.MULTILINE)

    try:
        url, token = (await eventually(greeting, 60)).groups()
        for run, revision in (*SDK_CLIENTS.values(), (inspector, LEGACY)):
            seen = await run(revision, url, token, STEPS)
            assert seen["results"]["echo"]["content"] == [{"type": "text", "text": "Echo: hi"}]
    finally:
        process.terminate()
        await asyncio.to_thread(process.wait, 60)
        print(output.read_text())
