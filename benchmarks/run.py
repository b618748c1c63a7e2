"""One run of the benchmark: its rows, each with processes of its own."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.client import Failure
from benchmarks.report import Table
from benchmarks.rig import Rig
from gateway.config.reader import ConfigError


@dataclass
class Run:
    seconds: float
    profiles: Path | None = None
    tables: list[Table] = field(default_factory=list)

    @contextmanager
    def row(self, title: str, note: str = "") -> Iterator[tuple[Rig, Table]]:
        """A failure ends the row and discards its figures; the run goes on."""
        table = Table(title, note)
        with tempfile.TemporaryDirectory(prefix="mcp-bench-") as folder:
            rig = Rig(Path(folder), self.profiles and self.profiles / re.sub(r"\W+", "-", title.lower()))
            try:
                yield rig, table
            except (Failure, ConfigError, OSError) as failure:
                table = Table(title, failure=str(failure) or repr(failure))
            finally:
                rig.stop()
        self.tables.append(table)
        print(table.markdown(), flush=True)
