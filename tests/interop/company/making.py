"""A made-up company: 20 backends, over 1,000 tools, 400 people, and a day of their calls."""

import itertools
import json
import math
import os
import random
import sys
import time
import uuid
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from gateway.telemetry.history.queries import ended_at
from gateway.telemetry.history.segments import history_folder
from gateway.telemetry.history.writing import MAX_SEGMENT_SIZE
from gateway.telemetry.record import Record

BACKENDS = (
    *("code", "tickets", "wiki", "crm", "chat", "files", "calendar", "mail", "warehouse", "metrics"),
    *("logs", "deploys", "billing", "support", "design", "contracts", "payroll", "search", "inventory"),
    "surveys",
)
BROKEN, PER_USER = "inventory", "files"
VERBS = ("get", "list", "search", "create", "update", "delete")
NOUNS = ("record", "comment", "project", "label", "report", "member", "folder", "export", "template")
TOOLS = [f"{verb}_{noun}" for noun in NOUNS for verb in VERBS]
GROUPS = ("engineering", "sales", "support", "finance", "design")
CLIENTS = ("claude-code", "cursor", "vs-code", "claude-desktop")
BYTES_A_LINE = 500
POLICY = {
    "tools": {
        "get_*": "allow",
        "list_*": "allow",
        "list_export": {"approve": {"groups": ["platform"]}},
        "search_*": {"rate": "60/minute", "redact": ["email"]},
        "create_*": {"groups": ["engineering", "support"], "audit": ["title"]},
        "update_*": {"groups": ["engineering"], "confirm": True},
        "delete_*": {"groups": ["platform"], "confirm": True},
    }
}


def person(number):
    """Returns the claims of a person's token."""
    group = GROUPS[number % len(GROUPS)]
    return {
        "sub": str(uuid.uuid5(uuid.NAMESPACE_OID, str(number))),
        "email": f"{group}.{number:03}@acme.example",
        "groups": ["staff", group, *(["platform"] if number % 40 == 0 else [])],
    }


def write_backend(folder, name, **changes):
    """Writes the server's script, and returns its entry for `backends`."""
    tools = [
        {
            "name": tool,
            "description": changes.get(
                tool, f"{tool.replace('_', ' a ').capitalize()} in {name}, as the caller."
            ),
            "inputSchema": {"type": "object", "properties": {"title": {"type": "string"}}},
        }
        for tool in TOOLS
    ]
    script = {
        "info": {"name": f"{name}-server", "version": f"{len(name) % 3 + 1}.{len(name)}.0"},
        "tools": tools,
    }
    (folder / f"{name}.json").write_text(json.dumps(script | changes))
    arguments = ["-S", str(Path(__file__).with_name("server.py")), str(folder / f"{name}.json")]
    return {
        "command": sys.executable,
        "args": arguments,
        "isolation": "user" if name == PER_USER else "shared",
    }


def write_history(data_dir, calls):
    """Writes a day of audit lines, in files of the size and with the times that the gateway gives them."""
    folder, lines = history_folder(data_dir), _day_of_calls(calls)
    folder.mkdir(parents=True)
    while batch := list(itertools.islice(lines, MAX_SEGMENT_SIZE // BYTES_A_LINE)):
        file = folder / f"{int(batch[0].time.timestamp() * 1000)}-0.jsonl"
        file.write_bytes(msgspec.json.Encoder().encode_lines(batch))
        ended = max(map(ended_at, batch[-100:]))
        os.utime(file, (ended, ended))


def _day_of_calls(calls):
    """It has a peak in working hours, and an outage in the last hour."""
    chance, now = random.Random(1), time.time()
    minutes = range(1440)
    busy = [
        0.12 + math.exp(-(((minute - 1130) / 210) ** 2)) + 0.5 * math.exp(-((minute / 160) ** 2))
        for minute in minutes
    ]
    popularity = [1 / (rank + 2) for rank in range(len(BACKENDS))]
    outcomes = {"ok": 950, "policy": 22, "argument_rule": 11, "tool_rate": 7, "unconfirmed": 4, "timeout": 2}
    drawn = zip(
        sorted(minute + chance.random() for minute in chance.choices(minutes, busy, k=calls)),
        chance.choices([person(number) for number in range(400)], k=calls),
        chance.choices(CLIENTS, k=calls),
        chance.choices(BACKENDS, popularity, k=calls),
        chance.choices(TOOLS, k=calls),
        chance.choices(list(outcomes), outcomes.values(), k=calls),
        strict=True,
    )
    for minute, who, client, backend, tool, outcome in drawn:
        age = 86400 - 60 * minute
        line = Record(
            datetime.fromtimestamp(now - age - 10, UTC), "10.0.4.17", "acme", who["sub"], who["email"]
        )
        line.client, line.method, line.status = client, "tools/call", 200
        line.backend, line.tool, line.rule = backend, f"{backend}_{tool}", f"{backend}.yaml:3"
        line.outcome = "backend_down" if backend == BROKEN and age < 3600 else outcome
        line.decision = "allow" if line.outcome in ("ok", "timeout", "backend_down") else "deny"
        if line.decision == "allow":
            line.duration_ms = round(chance.lognormvariate(4 + 0.4 * busy[int(minute)], 0.7), 3)
        yield line
