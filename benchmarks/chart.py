"""A bar chart of CPU per call, for the tables in which the gateway has peers."""

from html import escape

from benchmarks.report import Table, number

WIDTH, LEFT, LONGEST, STEP = 720, 100, 520, 22


def chart(tables: list[Table]) -> str:
    parts = [_text(16, 28, "CPU per call: shorter is better, and each group has its own scale", "bold")]
    y = 36
    for table in (table for table in tables if "gateway" in table.figures):
        y += STEP + 4
        parts.append(_text(16, y, table.title))
        costs = {name: table.median(name) for name in table.figures}
        for name, cost in costs.items():
            y += STEP
            length, colour = (
                cost / max(costs.values()) * LONGEST,
                "#0969da" if name == "gateway" else "#afb8c1",
            )
            parts += [
                _text(24, y, name),
                f'<rect x="{LEFT}" y="{y - 13}" width="{length:.0f}" height="16" fill="{colour}"/>',
                _text(LEFT + length + 6, y, f"{number(cost)} µs"),
            ]
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y + 20}"'
        ' font-family="sans-serif" font-size="13">'
    )
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y}" font-weight="{weight}">{escape(text)}</text>'
