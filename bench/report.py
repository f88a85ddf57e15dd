"""Figures as Markdown and SVG."""

from html import escape
from statistics import median

Figures = dict[str, dict[str, list[float]]]
COMPARED = ("requests_per_s", "_per_cpu_s", "fetches_per_1000")


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell(figures: Figures, subject: str, metric: str) -> str:
    """The median, and for a rate the median of each round's ratio of seawall's figure to it."""
    values = figures[subject].get(metric)
    if not values:
        return ""
    ours = figures.get("seawall", {}).get(metric)
    if subject == "seawall" or not metric.endswith(COMPARED) or not ours or not all(values):
        return number(median(values))
    return f"{number(median(values))} ({median(a / b for a, b in zip(ours, values, strict=True)):.3g}x)"


def table(figures: Figures) -> str:
    metrics = list(dict.fromkeys(metric for each in figures.values() for metric in each))
    rows = [["", *(metric.replace("_", " ") for metric in metrics)], ["---", *["--:"] * len(metrics)]]
    rows += [[subject, *(cell(figures, subject, metric) for metric in metrics)] for subject in figures]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def bars(title: str, figures: Figures) -> str:
    """The first metric, as a bar for each subject."""
    metric = next(iter(next(iter(figures.values()))))
    values = {subject: median(each[metric]) for subject, each in figures.items() if metric in each}
    shapes = f'<text x="10" y="20" font-weight="bold">{escape(title)}: {metric.replace("_", " ")}</text>'
    for row, (subject, value) in enumerate(values.items()):
        y, width = 34 + 26 * row, max(0, 380 * value / (max(values.values()) or 1))
        colour = "#0b6bcb" if subject == "seawall" else "#9aa5b1"
        shapes += f'<text x="160" y="{y + 14}" text-anchor="end">{escape(subject)}</text>'
        shapes += f'<rect x="170" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>'
        shapes += f'<text x="{176 + width:.0f}" y="{y + 14}">{number(value)}</text>'
    size = f'width="640" height="{42 + 26 * len(values)}" font-family="sans-serif" font-size="13"'
    paper = '<rect width="100%" height="100%" fill="white"/>'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{paper}{shapes}</svg>\n'
