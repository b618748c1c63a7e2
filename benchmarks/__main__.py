"""scripts/bench"""

import argparse
import os
import platform
import re
import resource
import subprocess
import sys
from pathlib import Path

import msgspec
import psutil
import uvloop

import gateway
from benchmarks import (
    confinement,
    crowd,
    features,
    guarded,
    policy_files,
    relaying,
    release,
    scaling,
    sizes,
    tenants,
)
from benchmarks.chart import chart
from benchmarks.company import finding, guards, pages, signing_in
from benchmarks.load import CONNECTIONS, ROUNDS
from benchmarks.report import summary
from benchmarks.rig import FASTMCP_PYTHON, MCP_PROXY, OTHER_CORES
from benchmarks.run import Run

SECTIONS = {
    "guarded": guarded.guarded,
    "stdio": relaying.stdio,
    "http": relaying.http,
    "large": relaying.large,
    "list": relaying.listing,
    "release": release.against_the_release,
    "sizes": sizes.sweep,
    "redaction": sizes.redaction,
    "users": scaling.users,
    "decision": scaling.decision,
    "streams": scaling.streams,
    "redis": scaling.redis,
    "tenants": tenants.neighbours,
    "crowd": crowd.crowd,
    "loading": policy_files.loading,
    "start": features.start,
    "sandbox": confinement.confinement,
    "elicitation": features.elicitation,
    "paging": features.paging,
    "firsts": features.firsts,
    "commands": features.commands,
    "search": finding.search,
    "pages": pages.pages,
    "sign-in": signing_in.sign_in,
    "flows": guards.flows,
    "approvals": guards.approvals,
    "checks": guards.checks,
    "egress": guards.egress,
}
_VERSION_COMMANDS = {
    "mcp-proxy": [MCP_PROXY, "--version"],
    "Node": ["node", "--version"],
    "FastMCP": [FASTMCP_PYTHON, "-c", "from importlib.metadata import version; print(version('fastmcp'))"],
    "nginx": ["nginx", "-v"],
    "Redis": ["redis-server", "--version"],
}


def setting() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = psutil.virtual_memory().total / 2**30
    facts = {
        "Hardware": f"{model[1] if model else platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB",
        "System": f"{platform.system()} {platform.release()}, load {os.getloadavg()[0]:.1f} at the start",
        "gateway": gateway.__version__,
        "Python": platform.python_version(),
    }
    for name, command in _VERSION_COMMANDS.items():
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        facts[name] = re.findall(r"\d+\.\d+\.\d+", output)[0]
    return facts


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bench", description="Measure the gateway beside its peers.")
    parser.add_argument("--only", metavar="NAME,...", default=",".join(SECTIONS), help=", ".join(SECTIONS))
    parser.add_argument(
        "--seconds", metavar="N", type=float, default=2, help="for each contender (default: 2)"
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="also write every round's figures")
    parser.add_argument("--chart", metavar="FILE.svg", type=Path, help="also draw the CPU per call")
    parser.add_argument("--profile", metavar="FOLDER", type=Path, help="run each gateway under cProfile")
    options = parser.parse_args()
    names = options.only.split(",")
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"no section is named {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    if not options.seconds > 0:
        parser.error("--seconds must be more than 0")

    os.sched_setaffinity(0, OTHER_CORES)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    run, facts = Run(options.seconds, options.profile), setting()
    print(*(f"- {name}: {value}" for name, value in facts.items()), sep="\n")
    print(
        f"\nA figure is the median of {ROUNDS} or more interleaved rounds, with the lowest and the highest."
        f" CPU is the bridge's alone, on one core, at {CONNECTIONS} connections unless a table says"
        " otherwise.\n"
    )
    for name in names:
        uvloop.run(SECTIONS[name](run))
    print(summary(run.tables))
    if options.json:
        everything = {"setting": facts, "seconds": run.seconds, "tables": run.tables}
        options.json.write_bytes(msgspec.json.format(msgspec.json.encode(everything)))
    if options.chart:
        options.chart.write_text(chart(run.tables), encoding="utf-8")
    return any(table.failure for table in run.tables)


if __name__ == "__main__":
    sys.exit(main())
