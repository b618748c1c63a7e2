"""The console's pages, the page for employees, and audit search by page and by command."""

import asyncio
import functools
import re
from asyncio.subprocess import PIPE
from contextlib import closing

from benchmarks.client import Failure, expect
from benchmarks.company import tools
from benchmarks.company.site import OPERATOR, PEOPLE, Site, company_row
from benchmarks.company.timing import FIRST, Stopwatch
from benchmarks.rig import ALL_CORES, GATEWAY, pinned
from benchmarks.run import Run
from gateway.auth.tokens.people import SAVE_SECONDS
from tests.interop.company import making

SIZES = ((2, 100, 10, 1000), (20, 10_000, PEOPLE, 1_000_000))
"""Backends, tools, people, and lines in the history."""
REPEATS = 3
PERSON = making.person(7)
ABSENT = "no line has this"


async def pages(run: Run) -> None:
    for backends, count, people, lines in SIZES:
        title = (
            f"Pages and audit search: {backends} backends, {count:,} tools, {people} people, {lines:,} lines"
        )
        with company_row(run, title, "A command's time includes starting Python.") as site:
            entries = tools.write_backends(site.rig.new_folder(), backends, count)
            making.write_history(site.data_dir, lines)
            async with site.serve(entries, making.POLICY, history={"size": "1GiB"}) as watch:
                listed = (await site.client(OPERATOR).rpc("tools/list", {}))["tools"]
                expect(len(listed), count)
                tool = f"{making.BACKENDS[0]}_{tools.definitions(count)[0]['name']}"
                for person in range(people):
                    with closing(site.client(person)) as client:
                        await client.call(tool)
                await asyncio.sleep(2 * SAVE_SECONDS)
                await site.open(OPERATOR, "approvals", "")  # It signs the browser in.
                await _console(site, watch, tool)
                await _audit_search(site, watch)


async def _console(site: Site, watch: Stopwatch, tool: str) -> None:
    email, backend = PERSON["email"], making.BACKENDS[0]
    shown = {
        "overview": ("console", backend),
        "overview of a week": ("console?period=7d", backend),
        "backends": ("console/backends", backend),
        "one backend": (f"console/backend?name={backend}", tool),
        "instances": ("console/instances", backend),
        "people": ("console/people", "@acme.example"),
        "one person": (f"console/person?tenant=acme&user={PERSON['sub']}", email),
        "access": ("console/access", "_get_"),
        "access of a person": (f"console/access?by=user&name={email}", "_get_"),
        "access to a tool": (f"console/access?by=tool&name={tool}", "@acme.example"),
        "access as CSV": ("console/access.csv", tool),
        "approvals": ("console/approvals", "Approvals"),
        "URL/me": ("me", backend),
        "URL/me, searching its tools": (f"me?tool={tool}", f">{tool}<"),
    }
    for line, (path, shows) in shown.items():
        await watch.time(line, functools.partial(site.open, OPERATOR, path, shows), REPEATS, 10)


async def _audit_search(site: Site, watch: Stopwatch) -> None:
    email = PERSON["email"]
    by_page = {
        "audit page": ("console/audit", "quiet_echo"),
        "audit page, one person": (f"console/audit?user={email}", f">{email}<"),
        "audit page, a tool": ("console/audit?tool=code_get_record", "code_get_record"),
        "audit page, no match": (f"console/audit?text={ABSENT}", "No .*match"),
        "audit as CSV": ("console/audit.csv", "tools/call"),
    }
    for line, (path, shows) in by_page.items():
        await watch.time(line, functools.partial(site.open, OPERATOR, path, shows), REPEATS, 10)
    by_command = {
        "audit": ([], "quiet_echo"),
        "audit --user": (["--user", email], email),
        "audit --text, no match": (["--text", ABSENT], r"\A[^\n]*\n?\Z"),
    }
    for line, (options, prints) in by_command.items():
        await watch.time(line, functools.partial(_audit_command, site, options, prints), 2, 2)
    slowest = max(site.table.median(line, FIRST) for line in site.table.figures)
    site.table.goal("ms for the slowest first page or search", slowest, "under", 1000)


async def _audit_command(site: Site, options: list[str], prints: str) -> None:
    command = pinned([GATEWAY, "audit", "-c", site.config, *options], ALL_CORES)
    process = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
    output, errors = await process.communicate()
    if process.returncode or not re.search(prints, output.decode()):
        raise Failure(f"{(output + errors)[-400:]!r}")
