"""Turning a sweep into a page, figures and tables."""

import io
import json
import os
import re
from base64 import b64encode
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2

from medianrl.core.errors import InputError, unknown_name
from medianrl.core.files import DRAFT, claiming, not_empty, write_whole
from medianrl.experiments.comparison import Comparison, improvements, ranking
from medianrl.experiments.facets import Matrix, Series, arrange, footnote_marks
from medianrl.experiments.folder import load_sweep, write_csv
from medianrl.experiments.labels import for_page
from medianrl.experiments.results import Sweep, cell_name, counted
from medianrl.experiments.statistics import RESAMPLES, format_number, score_cells
from medianrl.experiments.tables import appendix, main_table
from medianrl.options.commands import Reporting

PAGE, _LIST = "index.html", ".medianrl-report.json"
MOST_DRAWN = 40
"""The most facets that get figures, and the most rules or attacks in such a facet. The tables have no limit."""


@dataclass(frozen=True)
class Report:
    """The files that `report` wrote, and their numbers."""

    page: Path
    files: list[Path] = field(repr=False)
    summary: list[dict[str, Any]] = field(repr=False)
    """The rows of summary.csv: one per cell."""
    matrices: list[Matrix] = field(repr=False)
    scored: str = field(repr=False)
    """What a final return is."""
    comparison: Comparison = field(repr=False)

    @property
    def improvement(self) -> list[dict[str, Any]]:
        """The rows of improvement.csv: one per ordered pair of methods."""
        return self.comparison.rows()


def report(source: Sweep | str | os.PathLike[str], /, **options: Any) -> Report:
    """Write the report of a sweep or its folder. docs/reference/sweeps.md has the options."""
    asked = Reporting.check(options)
    sweep = (source if isinstance(source, Sweep) else load_sweep(source)).scored_by(asked.score)
    if not (out := asked.out or (sweep.folder and sweep.folder / "report")):
        raise InputError("out: the sweep has no folder, so give one for the report")
    with claiming(out) as folder:
        earlier = _earlier_files(folder, out)

    scores = score_cells(sweep, asked.failed_below)
    matrices, series = arrange(sweep.axes, scores)
    summary = [score.row() for score in scores]
    if (against := asked.against or next(iter(matrices[0].rows))) not in matrices[0].rows:
        raise InputError(f"against: {unknown_name('method', against, matrices[0].rows)}")
    comparison = Comparison(ranking(matrices), improvements(matrices), against)
    files = _draw(sweep, matrices, series, comparison, asked.x_axis)
    files["table.tex"] = _encoded(main_table(sweep, matrices, comparison))
    files["appendix.tex"] = _encoded(appendix(sweep, matrices))
    tables = {name: rows for name, rows in [("summary.csv", summary), ("improvement.csv", comparison.rows())] if rows}

    names = sorted([*files, *tables])
    for name in earlier:
        (folder / name).unlink(missing_ok=True)
    write_whole(folder / _LIST, json.dumps(names).encode())
    for name, content in files.items():
        write_whole(folder / name, content)
    for name, rows in tables.items():
        write_csv(folder / name, list(rows[0]), rows)
    return Report(out / PAGE, [out / name for name in names], summary, matrices, sweep.scored, comparison)


def _earlier_files(folder: Path, shown: Path) -> set[str]:
    """The files of an earlier report in the folder, which this one replaces."""
    names = {path.name for path in folder.iterdir()} - {_LIST + DRAFT}
    with suppress(OSError, ValueError, TypeError):
        return names & set(json.loads((folder / _LIST).read_bytes()))
    if names:
        raise not_empty(shown)
    return set()


def _draw(
    sweep: Sweep, matrices: Sequence[Matrix], series: Sequence[Series], comparison: Comparison, x_axis: str
) -> dict[str, bytes]:
    """The figures and the page, by file name."""
    from matplotlib import rc_context  # slow to import

    from medianrl.experiments import charts
    from medianrl.training.figures import warn_of_missing_glyphs

    files: dict[str, bytes] = {}
    missing: set[str] = set()

    def save(figure: Any, stem: str, **settings: Any) -> bytes:
        for kind, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
            stream = io.BytesIO()
            missing.update(figure.save_quietly(stream, format=kind, dpi="figure", metadata=metadata, **settings))
            files[f"{stem}.{kind}"] = stream.getvalue()
        return stream.getvalue()

    curves, shares = {}, {}
    with rc_context(charts.STYLE):
        for index, suffix in _drawn(matrices, [matrix.title for matrix in matrices]):
            save(charts.draw_heat_map(matrices[index], sweep), f"heatmap{suffix}", bbox_inches="tight")
            tiled = charts.draw_curves(matrices[index], x_axis)
            curves[index] = tiled.tiles(save(tiled.figure, f"curves{suffix}"))
        for index, suffix in _drawn([each.matrices[0] for each in series], [each.title for each in series]):
            tiled = charts.draw_shares(series[index], sweep)
            shares[index] = tiled.tiles(save(tiled.figure, f"share{suffix}"))
        if any(other == comparison.against for _, other in comparison.improvements):
            save(charts.draw_improvements(comparison), "improvement", bbox_inches="tight")
    warn_of_missing_glyphs(missing)
    shown = {"matrices": matrices, "series": series, "curves": curves, "shares": shares, "comparison": comparison}
    return files | {PAGE: _page(sweep, charts=charts, options=_options_by_method(matrices), **shown)}


def _page(sweep: Sweep, **values: Any) -> bytes:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["maths"] = for_page
    values |= {each.__name__: each for each in (b64encode, cell_name, counted, footnote_marks, format_number)}
    values |= {"sweep": sweep, "resamples": f"{RESAMPLES:,}"}
    return _encoded(templates.get_template("page.html").render(values).strip() + "\n")


def _options_by_method(matrices: Sequence[Matrix]) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
    """Each option's values: those that all methods share, and then each method's others."""
    cells = [(rule, score.cell) for matrix in matrices for rule, row in matrix.rows.items() for score in row]
    values = defaultdict[str, dict[str, dict[str, None]]](dict)
    for rule, cell in [each for each in cells if each[1].key] or cells:
        for name, value in cell.options.items():
            values[rule].setdefault(name, {})[str(value)] = None
    texts = {rule: {name: " | ".join(found) for name, found in own.items()} for rule, own in values.items()}
    first = next(iter(texts.values()))
    shared = {name: text for name, text in first.items() if all(own.get(name) == text for own in texts.values())}
    own = {rule: {name: text for name, text in each.items() if name not in shared} for rule, each in texts.items()}
    return {name: text for name, text in shared.items() if text not in ("[]", "{}") or name == "hidden"}, own


def _drawn(matrices: Sequence[Matrix], titles: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The index of each matrix that gets figures, and the suffix of their file names."""
    slugs = ["-".join(re.findall("[a-z0-9]+", title.lower()))[:80] for title in titles[:MOST_DRAWN]]
    for index, (matrix, slug) in enumerate(zip(matrices, slugs, strict=False)):
        if max(len(matrix.rows), len(matrix.attacks)) <= MOST_DRAWN:
            yield index, f"-{slug}" * bool(slug) + f"_{index + 1}" * (slugs.count(slug) > 1)


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")
