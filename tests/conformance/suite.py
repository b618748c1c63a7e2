"""Runs the official conformance suite, and the backends that it is run against."""

import asyncio
import contextlib
import json
import re
from asyncio.subprocess import PIPE, STDOUT
from pathlib import Path

import yaml

NODE_FOLDER = Path(__file__).parents[1] / "node"
SUITE = NODE_FOLDER / "node_modules/@modelcontextprotocol/conformance"
REVISIONS = {"legacy": "2025-11-25", "modern": "2026-07-28"}
REQUIRED_COUNTS = {"legacy": 30, "modern": 37}

# The suite is content with any result here. The fixtures answer with what they were told, so look for that.
EVIDENCE = {
    "completion-complete": ["testville"],
    "tools-call-simple-text": ["Plain text."],
    "tools-call-error": ["This tool always fails."],
    "tools-call-sampling": ["This is a test response from the client"],
    "tools-call-elicitation": ["testuser"],
    "sep-2322-elicitation-complete": ["Alice"],
    "sep-2322-sampling-complete": ["is Paris"],
    "sep-2322-list-roots-complete": ["file:///test/root"],
    "sep-2322-request-state-complete": ["accept"],
    "sep-2322-multiple-inputs-complete": ["Alice", "Hello there!", "file:///test/root"],
    "sep-2322-multi-round-r3": ["Alice", "blue"],
    "sep-2322-non-tool-complete": ["test context"],
}

# The suite skips this scenario's one check whatever the server does.
NEVER_RUN = "tasks-status-notifications"


def backend_command(era, transport):
    return ["node", str(NODE_FOLDER / f"fixtures/conformance/{era}.mjs"), transport]


@contextlib.asynccontextmanager
async def http_backend(era):
    """Gives the URL of a running fixture."""
    process = await asyncio.create_subprocess_exec(*backend_command(era, "http"), stdin=PIPE, stdout=PIPE)
    try:
        yield (await process.stdout.readline()).decode().strip()
    finally:
        process.stdin.close()
        await process.wait()


def scenarios(era):
    """Those that a revision requires, and those that the suite runs with them but does not score."""
    listed = yaml.safe_load((SUITE / f"requirements/{REVISIONS[era]}.yaml").read_text())
    assert len(listed["server"]) == REQUIRED_COUNTS[era]
    unscored = {entry["scenario"] for entry in listed["not_scored"] if entry["leg"] == "server"}
    return {*listed["server"], *unscored} - {NEVER_RUN}


async def run_suite(url, era, folder):
    """Each scenario's checks, as a client of `era` found them."""
    arguments = ["server", "--url", url, "--requirements", REVISIONS[era], "--output-dir", folder]
    process = await asyncio.create_subprocess_exec(
        "node", SUITE / "dist/index.js", *arguments, stdout=PIPE, stderr=STDOUT
    )
    output, _ = await process.communicate()
    print(output.decode())
    return {
        re.fullmatch(r"server-(.+)-\d{4}-\d\d-\d\dT.+", file.parent.name)[1]: json.loads(file.read_text())
        for file in folder.glob("server-*/checks.json")
    }


def shortfalls(results, wanted):
    """Why each check of the `wanted` scenarios is short of a success. A warning or a skip is."""
    found = {}
    for scenario in wanted:
        checks = [check for check in results.get(scenario, ()) if check["status"] != "INFO"]
        if not checks:
            found[scenario] = "checked nothing"
        for check in checks:
            details = json.dumps(check.get("details"))
            if check["status"] != "SUCCESS":
                found[check["id"]] = f"{check['status']} in {scenario}: {check.get('errorMessage')} {details}"
            elif not all(words in details for words in EVIDENCE.get(check["id"], ())):
                found[check["id"]] = f"wrong result in {scenario}: {details}"
    return found
