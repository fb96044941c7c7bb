"""Benchmark results and their Markdown table."""

from dataclasses import asdict, dataclass
from typing import Literal

# Fields whose key in the JSON report differs from their name. The keys are stable, so that reports stay comparable.
_JSON_KEYS = {"label": "what", "baseline": "yardstick", "status": "verdict"}


@dataclass(frozen=True)
class Result:
    label: str
    value: float | None = None
    unit: str = ""
    baseline: float | None = None
    ratio: float | None = None
    target: str = ""
    status: Literal["met", "missed", "failed", ""] = ""
    note: str = ""

    def to_json(self) -> dict[str, object]:
        return {_JSON_KEYS.get(name, name): value for name, value in asdict(self).items()}

    def format_row(self) -> str:
        value, baseline = (
            "" if quantity is None else f"{format_number(quantity)} {self.unit}".strip()
            for quantity in (self.value, self.baseline)
        )
        ratio = "" if self.ratio is None else f"{format_number(self.ratio)}×"
        cells = (self.label, value, baseline, ratio, self.target, self.status, self.note)
        return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.4g}" if abs(value) >= 10 else f"{value:.3g}"


def format_table(results: list[Result]) -> str:
    header_rows = ["| metric | Jobspine | baseline | ratio | target | status | note |", "|---" * 7 + "|"]
    return "\n".join(header_rows + [result.format_row() for result in results])


def check_at_most(label: str, value: float, unit: str, limit: float, note: str = "") -> Result:
    target = f"≤ {format_number(limit)} {unit}".strip()
    return Result(label, value, unit, target=target, status="met" if value <= limit else "missed", note=note)


def check_at_least(label: str, value: float, unit: str, limit: float, note: str = "") -> Result:
    target = f"≥ {format_number(limit)} {unit}".strip()
    return Result(label, value, unit, target=target, status="met" if value >= limit else "missed", note=note)


def compare_to_baseline(
    label: str, value: float, unit: str, baseline: float | None, min_ratio: float, note: str = ""
) -> Result:
    """The ratio is `value / baseline` for a rate (`unit` ends in /s), else `baseline / value`: higher is better."""
    target = f"≥ {format_number(min_ratio)}×"
    if baseline is None:
        return Result(label, value, unit, target=target, note=f"no baseline was run. {note}")
    ratio = value / baseline if unit.endswith("/s") else baseline / value
    return Result(label, value, unit, baseline, ratio, target, "met" if ratio >= min_ratio else "missed", note)


def check_growth(label: str, base_value: float, scaled_value: float, unit: str, limit: float = 12) -> Result:
    ratio = scaled_value / base_value
    status: Literal["met", "missed"] = "met" if ratio <= limit else "missed"
    return Result(
        label,
        scaled_value,
        unit,
        base_value,
        ratio,
        f"≤ {format_number(limit)}×",
        status,
        "baseline is 1/10 of the size",
    )
