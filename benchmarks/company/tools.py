"""The company's backends. Their tools are Python's documented functions, so no word was chosen for search."""

import functools
import itertools
import random
import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from benchmarks.backend import Json
from benchmarks.client import expect
from gateway.catalog.search_index import words_of
from tests.interop.company import making

_FUNCTION = re.compile(r'def ([a-z]\w{2,30})\(([^()]*)\)[^:\n]*:\s+"""([^"]{40,1500})"""')


def _functions() -> Iterator[tuple[str, str, str]]:
    """Yields names, parameters and docstrings: of the standard library, and then of installed packages."""
    for kind in ("stdlib", "purelib"):
        for file in sorted(Path(sysconfig.get_path(kind)).rglob("*.py")):
            yield from _FUNCTION.findall(file.read_text(errors="replace"))


@functools.cache
def definitions(count: int) -> list[Json]:
    """Each name starts with one of the verbs by which the company's policy decides."""
    tools = []
    for number, (name, parameters, text) in enumerate(itertools.islice(_functions(), count)):
        arguments = {each: {"type": "string"} for each in re.findall(r"(?:^|,)\s*(\w+)", parameters)}
        tools.append(
            {
                "name": f"{making.VERBS[number % len(making.VERBS)]}_{name}_{number}",
                "description": " ".join(text.encode("ascii", "ignore").decode().split()),
                "inputSchema": {"type": "object", "properties": arguments},
            }
        )
    expect(len(tools), count)
    return tools


def write_backends(folder: Path, backends: int, tools: int) -> dict[str, Json]:
    share, entries = tools // backends, {}
    for number, name in enumerate(making.BACKENDS[:backends]):
        own = definitions(tools)[number * share : (number + 1) * share]
        entries[name] = making.write_backend(folder, name, tools=own) | {"isolation": "shared"}
    return entries


def queries(tools: int, count: int) -> list[str]:
    """Each is the first 2 to 30 words of some tool's description, less those of one or two letters."""
    chance, found = random.Random(1), []
    for tool in chance.choices(definitions(tools), k=count):
        words = [word for word in tool["description"].split() if len(word) > 2]
        found.append(" ".join(words[: chance.choice((2, 4, 6, 8, 12, 30))]))
    return [query for query in found if words_of(query)]
