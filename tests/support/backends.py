import json
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import eventually, free_port, is_listening

PROGRAM = str(Path(__file__).with_name("scripted.py"))


class Scripted:
    """Runs scripted.py. `config` is its entry for `backends`, with `prefix: ""` unless one is given."""

    def __init__(self, folder, era, transport, quirks, tools, settings):
        self.era, self.transport, self.process = era, transport, None
        self.folder = folder
        folder.mkdir()
        (folder / "script.json").write_text(json.dumps({"era": era, "quirks": quirks, "tools": tools}))
        self.port = free_port()
        if transport == "stdio":
            self.config = {"command": sys.executable, "args": ["-S", PROGRAM, str(folder)]}
        else:
            self.config = {"type": transport, "url": f"http://127.0.0.1:{self.port}/{transport}"}
        self.config |= {"prefix": ""} | settings
        if self.config["prefix"] is None:
            del self.config["prefix"]

    async def start(self):
        if self.transport != "stdio":
            self.process = subprocess.Popen([sys.executable, PROGRAM, self.folder, str(self.port)])
            await eventually(lambda: is_listening(self.port), 60)
        return self

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def journal(self):
        """Each entry has `pid`, and either `event` or the `message` that came and its `headers`."""
        file = self.folder / "journal.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def seen(self, method):
        messages = [entry["message"] for entry in self.journal() if "message" in entry]
        return [message for message in messages if message.get("method") == method]

    def calls(self):
        return [message["params"]["name"] for message in self.seen("tools/call")]

    def events(self, name):
        """`started`, or `cancelled` for each call that was."""
        return [entry for entry in self.journal() if entry.get("event") == name]
