"""The short Markdown summary of a check, which is meant to be pasted into a bug report."""

import statistics
import textwrap
from collections.abc import Iterable, Sequence

from benchmarks.gpu_check.records import FAILED, PASSED, SKIPPED, UNFINISHED, Record
from benchmarks.gpu_check.runner import Result

OURS = "jax_deform"  # Among the contenders in a record's "times".
_MOST_FAILURES = 5  # For each stage. The JSON files have them all.
_LONGEST_MESSAGE = 240
_PASSES = ("forward_ms", "both_ms")


def three_digits(value: float) -> str:
    """With trailing zeros, and with no exponent for large values."""
    return f"{float(f'{value:.3g}'):.0f}" if value >= 99.95 else f"{value:#.3g}"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _stage_row(result: Result) -> list[str]:
    counts = {outcome: len(result.with_outcome(outcome)) for outcome in (PASSED, FAILED, SKIPPED, UNFINISHED)}
    counts["not reached"] = max(result.planned - len(result.records), 0)
    verdict = "; ".join(filter(None, [result.problem and f"**{result.problem}**", result.remark])) or "ok"
    cases = ", ".join(f"{count} {outcome}" for outcome, count in counts.items() if count)
    return [result.name, verdict, f"{result.seconds:.0f}", cases]


def _failures(result: Result) -> list[str]:
    """An unfinished case is listed too, since that case may have hung or crashed."""
    bad = result.with_outcome(FAILED) + result.with_outcome(UNFINISHED)
    lines = [
        f"- `{record['name']}`: {textwrap.shorten(record.get('message', 'did not finish'), _LONGEST_MESSAGE)}"
        for record in bad[:_MOST_FAILURES]
    ]
    if len(bad) > _MOST_FAILURES:
        lines.append(f"- {len(bad) - _MOST_FAILURES} more are in `{result.name}.json`")
    if result.problem and not bad and result.end_of_log:
        lines.append(f"- The log ends: {textwrap.shorten(result.end_of_log, _LONGEST_MESSAGE)}")
    return lines


def _pair(values: Iterable[float | None]) -> str:
    return " / ".join("-" if value is None else three_digits(value) for value in values)


def _mean_ratios(records: Sequence[Record], contender: str) -> str:
    rows = [record["times"] for record in records if {OURS, contender} <= record["times"].keys()]
    ratios = ([row[contender][key] / row[OURS][key] for row in rows if row[contender][key]] for key in _PASSES)
    return _pair(statistics.geometric_mean(some) if some else None for some in ratios) if rows else ""


def _times(records: Sequence[Record]) -> str:
    contenders = list(dict.fromkeys(name for record in records for name in record["times"]))
    rows = [
        [record["name"] + ("" if record["outcome"] == PASSED else " (FAILED)")]
        + [_pair(map(record["times"][name].get, _PASSES)) if name in record["times"] else "" for name in contenders]
        for record in records
    ]
    for dtype in ("bfloat16", "float32"):
        if layers := [record for record in records if record["name"].startswith(f"{dtype} ")]:
            rows.append([f"{dtype}: geometric mean over ours", *(_mean_ratios(layers, name) for name in contenders)])
    return _table(["", *contenders], rows)


def summary(title: str, machine: str, results: Sequence[Result]) -> str:
    verdict = "FAILED" if any(result.problem for result in results) else "passed"
    parts = [f"# {title}: {verdict}", f"```\n{machine.strip()}\n```"]
    parts.append(_table(["Stage", "Result", "Seconds", "Cases"], map(_stage_row, results)))
    for result in results:
        if failures := _failures(result):
            parts += [f"Not passed in `{result.name}`:", "\n".join(failures)]
        if timed := [record for record in result.records if record.get("times")]:
            parts += [f"`{result.name}`: milliseconds, forward / forward+backward.", _times(timed)]
        parts += dict.fromkeys(note for record in result.records for note in record.get("notes", ()))
    return "\n\n".join(parts) + "\n"
