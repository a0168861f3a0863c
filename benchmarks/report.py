"""Writes the measurements as Markdown tables and a chart."""

import importlib.metadata
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks.cases import FAMILY, LAYERS, Case, Conv
from benchmarks.comparisons import COMPARISONS, depth_memory
from benchmarks.jobs import JOBS
from benchmarks.large import Large, Plan
from benchmarks.measure import (
    BFLOAT16,
    COLLAPSED,
    DEFORM_CONV,
    GRID_SAMPLE,
    LAYER,
    MARK,
    NCNN,
    ONEDNN,
    ONEDNN_LAYER,
    ONEDNN_PREDICTOR,
    ONNX,
    OURS,
    PLAIN,
    PREDICTOR,
    REPRODUCIBLE,
    TENFOLD,
    TORCHVISION,
    WIDE,
    XLA,
    ZERO,
    Figures,
)
from benchmarks.neighbours import NEIGHBOURS
from benchmarks.swapped import ADJOINTS, MAP_COORDINATES
from benchmarks.tables import hardware, table

Results = Mapping[Any, dict[str, Figures]]  # By case or comparison.
PEERS = (OURS, ONEDNN, PLAIN, NCNN, ONNX, XLA, TORCHVISION, GRID_SAMPLE, DEFORM_CONV)
VARIANTS = (BFLOAT16, TENFOLD, ZERO, WIDE, COLLAPSED, REPRODUCIBLE)
PASSES = {"forward_ms": "Forward", "both_ms": "Forward+backward"}
_TIMES, _MEMORY = "Milliseconds, forward / forward+backward", "Temporary megabytes of forward+backward"


def _by_contender(results: Results, names: Sequence[str], fields: Sequence[str], relative: bool = False) -> str:
    def cell(row: dict[str, Figures], name: str) -> str:
        if name in row and relative:
            return _joined(_speeds(row, name, OURS), 2)
        return _joined((getattr(row[name], field) for field in fields), 1) if name in row else ""

    names = [name for name in names if any(cell(row, name) for row in results.values())]
    rows = [[case.name, *(cell(row, name) for name in names)] for case, row in results.items()]
    if relative:
        means = (
            _geometric_means(_speeds(row, name, OURS) for row in results.values() if name in row) for name in names
        )
        rows.append(["geometric mean", *(_joined(pair, 2) for pair in means)])
    return table(["", *names], rows)


def _ungrouped(case: Case) -> bool:
    """XLA's grouped convolution is slow enough to flatter any mean."""
    return isinstance(case, Conv) and case.feature_groups == 1


def _ratios(results: Results, name: str, field: str) -> list[float]:
    """A contender's times over ours."""
    return [
        getattr(row[name], field) / getattr(row[OURS], field)
        for case, row in results.items()
        if name in row and getattr(row[name], field) and (name != PLAIN or _ungrouped(case))
    ]


def _speedups(results: Results) -> str:
    rows = []
    for name in PEERS[1:]:
        for field, title in PASSES.items():
            if ratios := _ratios(results, name, field):
                figures = statistics.geometric_mean(ratios), min(ratios), max(ratios)
                rows.append([f"{title}, {name}", str(len(ratios)), *(f"{value:.2f}" for value in figures)])
    return table(["Our speed beside", "Layers", "Geometric mean", "Lowest", "Highest"], rows)


def _speeds(row: dict[str, Figures], name: str, mark: str) -> list[float]:
    """How many times faster one contender is than another, in each pass that both have."""
    pairs = ((getattr(row[name], field), getattr(row[mark], field)) for field in PASSES)
    return [theirs / ours for ours, theirs in pairs if ours and theirs]


def _joined(values: Iterable[float | None], digits: int) -> str:
    return " / ".join(f"{value:,.{digits}f}" for value in values if value is not None)


def _over_onednn(results: Results) -> str:
    pairs = (OURS, ONEDNN), (LAYER, ONEDNN_LAYER), (PREDICTOR, ONEDNN_PREDICTOR)
    ratios = {
        case.name: [_speeds(row, *pair) if pair[0] in row else [] for pair in pairs] for case, row in results.items()
    }
    ratios["geometric mean"] = [_geometric_means(column) for column in zip(*ratios.values(), strict=True)]
    rows = [[name, *(_joined(pair, 2) for pair in row)] for name, row in ratios.items()]
    return table(["", "The operator beside one", "The whole layer beside two", "A 3×3 predictor beside one"], rows)


def _geometric_means(rows: Iterable[list[float]]) -> list[float]:
    """Of each column, over the rows that are not empty."""
    return [statistics.geometric_mean(column) for column in zip(*filter(None, rows), strict=True)]


def _comparisons(results: Results, with_mean: bool = False) -> str:
    ratios = {case: _speeds(row, OURS, MARK) for case, row in results.items()}
    rows = [
        [
            case.subject,
            case.mark,
            *(_joined([f.forward_ms, f.both_ms], 1) for f in (row[OURS], row[MARK])),
            _joined(ratios[case], 2),
            _joined([row[OURS].temporary_mb], 1),
        ]
        for case, row in results.items()
    ]
    if with_mean:
        rows.append(["geometric mean", "", "", "", _joined(_geometric_means(ratios.values()), 2), ""])
    return table(["", "Beside", "Its time", "The other's", "Speed", "Temporary MB"], rows)


def _among(results: Results, cases: Sequence[Any]) -> Results:
    return {case: row for case, row in results.items() if case in cases}


def _layers_page(results: Results) -> Iterator[str]:
    if not (layers := _among(results, LAYERS)):
        return
    yield from [_speedups(layers), f"The {PLAIN} rows leave out the grouped layer."]
    yield from ["## Times", f"{_TIMES}:", _by_contender(layers, PEERS, list(PASSES))]
    yield "With the predictor, and the predictor alone:"
    yield _by_contender(layers, [LAYER, ONEDNN_LAYER, PREDICTOR, ONEDNN_PREDICTOR], list(PASSES))
    if all(ONEDNN in row for row in layers.values()):
        yield from ["Our speed beside oneDNN's direct convolutions, forward / forward+backward:", _over_onednn(layers)]
    yield "Our speed on other inputs, beside our own calls above, forward / forward+backward:"
    yield _by_contender(layers, VARIANTS, list(PASSES), relative=True)
    yield from ["## Memory", f"{_MEMORY}:", _by_contender(layers, [OURS, TENFOLD, LAYER, *PEERS[1:]], ["temporary_mb"])]


def _others_page(results: Results) -> Iterator[str]:
    if family := _among(results, FAMILY):
        yield from ["## Other operators", f"{_TIMES}:", _by_contender(family, [*PEERS, REPRODUCIBLE], list(PASSES))]
        yield from [f"{_MEMORY}:", _by_contender(family, PEERS, ["temporary_mb"])]
    if swapped := _among(results, MAP_COORDINATES):
        yield from ["## With one import changed", f"`compat.map_coordinates`. {_TIMES}:", _comparisons(swapped, True)]
    if adjoints := _among(results, ADJOINTS):
        yield from ["## Correlation and splatting", f"{_TIMES}:", _comparisons(adjoints)]
    if neighbours := _among(results, NEIGHBOURS):
        shapes = "Convolutions are 3×3 on 2×64×64, with 8 offset groups and 64 outputs, unless a row says otherwise."
        turn = "A turn is a `resample` that turns a 1080×1920 image of C channels by 17°."
        yield from ["## Widths, boundaries and filters", f"{shapes} {turn} {_TIMES}:", _comparisons(neighbours)]
    if jobs := _among(results, JOBS):
        yield from ["## Splines, pyramids, particles and flows", f"{_TIMES}:", _comparisons(jobs)]
    if hard := _among(results, COMPARISONS):
        yield from ["## Hard cases", f"{_TIMES}:", _comparisons(hard)]
        depth = "A gated depth convolution on 8×480×640×32 with 8 groups"
        yield f"{depth} needs {depth_memory():.1f} times its offsets' size in temporary memory."


def _large_inputs(plans: Mapping[Large, Plan]) -> Iterator[str]:
    if not plans:
        return
    yield from ["## Large inputs in plain JAX", f"Forward+backward with {XLA} in float32, compiled but not run:"]
    rows = [
        [
            case.subject,
            _joined([plan.own_bytes / 1e6], 0),
            _joined([plan.temporary_bytes / 1e6], 0),
            _joined([plan.compile_seconds], 1),
        ]
        for case, plan in plans.items()
    ]
    yield table(["", "Inputs and result, MB", "Temporary MB", "Seconds to compile"], rows)


def pages(results: Results, plans: Mapping[Large, Plan], dtype: str, rounds: int) -> dict[str, str]:
    """By file name. A page that has none of its cases is left out."""
    peers = ("jax", TORCHVISION, *((ONNX, NCNN) if jax.default_backend() == "cpu" else ()))
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in peers)
    method = f"Written by `python -m benchmarks`: {dtype}, the least of {rounds} rounds, on {hardware()}; {versions}."
    method += " A speed is the other call's time divided by the named call's, so above 1 the named call is faster."
    contents = {
        "results.md": ("Convolution layers", list(_layers_page(results))),
        "other-cases.md": ("Other operators and hard cases", [*_others_page(results), *_large_inputs(plans)]),
    }
    return {
        name: "\n\n".join([f"# {title}", method, *parts]) + "\n" for name, (title, parts) in contents.items() if parts
    }


def chart(results: Results, path: Path) -> None:
    layers = {case.name: row for case, row in results.items() if case in LAYERS}
    if not layers:
        return
    figure = Figure(figsize=(11, 5), layout="constrained")
    names = [name for name in PEERS if name in next(iter(layers.values()))]
    for ax, (field, title) in zip(figure.subplots(1, 2, sharey=True), PASSES.items(), strict=True):
        for i, name in enumerate(names):
            times = [(name in row and getattr(row[name], field)) or np.nan for row in layers.values()]
            ax.barh(np.arange(len(layers)) + (i - (len(names) - 1) / 2) * 0.12, times, 0.12, label=name)
        ax.set(title=title, xscale="log", xlabel="milliseconds (shorter is faster)", ylim=(len(layers) - 0.5, -0.5))
        ax.set_yticks(range(len(layers)), list(layers))
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=len(names))
    figure.suptitle(hardware())
    figure.savefig(path, dpi=90)
