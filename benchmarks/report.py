"""Tables of figures, and the goals that they meet or miss."""

import operator
import statistics
from dataclasses import dataclass, field

CPU, RATE, MEAN, P50, P99 = "CPU µs/call", "calls/s", "mean ms", "p50 ms", "p99 ms"
SAME = 1.1
"""The largest ratio that counts as "the same" or "no slower": rounds differ by about this much."""

_TESTS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass
class Goal:
    what: str
    value: float
    target: str
    met: bool


@dataclass
class Table:
    title: str
    note: str = ""
    figures: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By line and column, one value for each round."""
    goals: list[Goal] = field(default_factory=list)
    failure: str = ""

    def add(self, line: str, values: dict[str, float]) -> None:
        for column, value in values.items():
            self.figures.setdefault(line, {}).setdefault(column, []).append(value)

    def median(self, line: str, column: str = CPU) -> float:
        return statistics.median(self.figures[line][column])

    def goal(self, what: str, value: float, test: str, bound: float) -> None:
        self.goals.append(Goal(what, value, f"{test} {bound:g}", _TESTS[test](value, bound)))

    def ratio(self, line: str, other: str, test: str, bound: float, column: str = CPU) -> None:
        value = self.median(line, column) / self.median(other, column)
        self.goal(f"{column}: {line} ÷ {other}", value, test, bound)

    def markdown(self) -> str:
        if self.failure:
            return f"### {self.title}\n\n**Failed:** {self.failure}\n"
        columns = list(dict.fromkeys(column for line in self.figures.values() for column in line))
        lines = [[name, *(_cell(line.get(each)) for each in columns)] for name, line in self.figures.items()]
        goals = [f"- {goal.what} = {goal.value:.4g}; {goal.target}: {_verdict(goal)}" for goal in self.goals]
        parts = [f"### {self.title}", self.note, _grid(["", *columns], lines), "\n".join(goals)]
        return "\n\n".join(filter(None, parts)) + "\n"


def summary(tables: list[Table]) -> str:
    lines = []
    for table in tables:
        if table.failure:
            lines.append([table.title, "", "", "", "**failed**"])
        lines += [
            [table.title, goal.what, f"{goal.value:.4g}", goal.target, _verdict(goal)] for goal in table.goals
        ]
    return "### Goals\n\n" + _grid(["Work", "Figure", "Measured", "Goal", ""], lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _verdict(goal: Goal) -> str:
    return "met" if goal.met else "**missed**"


def _cell(values: list[float] | None) -> str:
    if not values:
        return ""
    spread = f" ({number(min(values))} to {number(max(values))})" if min(values) != max(values) else ""
    return number(statistics.median(values)) + spread


def _grid(head: list[str], lines: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(line) + " |" for line in (head, ["---"] * len(head), *lines))
