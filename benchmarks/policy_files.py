"""How long a large policy takes to load."""

import time

from benchmarks.load import ROUNDS
from benchmarks.rig import stdio_backend
from benchmarks.run import Run
from gateway.config.settings import load_settings
from gateway.policy.policies import Policies

SIZES = (1250, 5000)
SHAPES = {
    "grants for users on one tool": ("tools:\n  a:\n", "  - {tenants: acme, users: u#}"),
    "grants by claim that refine a pattern": (
        "tools:\n  '*': {confirm: true}\n  a:\n",
        "  - {claims: {team: t#}}",
    ),
    "patterns for tools": ("tools:\n", "  '*_t#_*': {groups: g#}"),
    "folders of resources": ("resources:\n", "  'db://t#/*': allow"),
    "folders of each tenant": ("resources:\n", "  'db://{tenant}/t#/*': {groups: g#}"),
    "patterns with the same ends": ("resources:\n", "  'db://*/t#/*.md': {groups: g#}"),
}
"""How the file begins, and its repeated line. Each has its own number in place of #."""
LINEAR = 1.5
"""How much dearer an entry may be in the larger file. A square law gives 4."""


async def loading(run: Run) -> None:
    note = "Seconds to read, check and index one file, as `serve`, `check` and a reload do."
    with run.row("Loading a large policy", note) as (rig, table):
        config = rig.configure({"bench": stdio_backend("modern")})
        settings = load_settings(config)
        small, large = columns = [f"{size:,} entries" for size in SIZES]
        for name, (start, line) in SHAPES.items():
            for size, column in [*zip(SIZES, columns, strict=True)] * ROUNDS:
                lines = "".join(line.replace("#", str(number)) + "\n" for number in range(size))
                (config.parent / "policies/bench.yaml").write_text(f"backend: bench\n{start}{lines}")
                began = time.process_time()
                policies = Policies.load(settings)
                table.add(name, {column: time.process_time() - began})
                del policies  # Freeing it is no part of the next one's time.
        slowest = max(table.median(name, large) for name in SHAPES)
        growth = max(table.median(name, large) / table.median(name, small) for name in SHAPES)
        table.goal(f"seconds for {large}, at worst", slowest, "under", 1)
        table.goal(
            "cost of an entry: larger ÷ smaller, at worst", growth * SIZES[0] / SIZES[1], "at most", LINEAR
        )
