"""A report as one HTML page, with no script and nothing to fetch."""

import base64
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from medianrl.experiments.charts import line_style, shade
from medianrl.experiments.facets import Matrix, Series, marks
from medianrl.experiments.results import FAILED, PENDING, Sweep, cell_name, counted
from medianrl.experiments.scores import Score, number
from medianrl.experiments.statistics import RESAMPLES

Tiles = Sequence[tuple[str, bytes]]
"""Each panel's title and PNG."""

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_WIDE = 12


class Html(str):
    """Markup. Any other text is escaped on its way into the page."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    opening = "".join(
        f' {key.strip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    inner = "".join(child if isinstance(child, Html) else escape(str(child)) for child in children)
    return Html(f"<{name}{opening}>" if name in ("img", "meta") else f"<{name}{opening}>{inner}</{name}>")


def render_page(sweep: Sweep, matrices: Sequence[tuple[Matrix, Tiles]], series: Sequence[tuple[Series, Tiles]]) -> str:
    sections = [(_dressed("Return against the attackers' share", each.title), _shares(each, t)) for each, t in series]
    sections += [(matrix.title or "Results", _matrix(matrix, tiles)) for matrix, tiles in matrices]
    sections += [("Runs without a result", missing)] if (missing := list(_missing(sweep))) else []
    sections.append(("Options", _options(sweep)))
    body = [
        *_header(sweep),
        tag("nav", *(tag("a", title, href=f"#s{index}") for index, (title, _) in enumerate(sections))),
        *(tag("section", tag("h2", title), *parts, id=f"s{index}") for index, (title, parts) in enumerate(sections)),
    ]
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("title", sweep.name),
        tag("style", Html(Path(__file__).with_suffix(".css").read_text("utf-8"))),
    ]
    return f"<!doctype html>\n{tag('html', tag('head', *head), tag('body', *body), lang='en')}\n"


def _dressed(title: str, detail: str) -> str:
    return f"{title}: {detail}" if detail else title


def _header(sweep: Sweep) -> Iterator[Html]:
    counts = sweep.counts()
    yield tag("h1", sweep.name)
    yield tag("p", f"{sweep!r}. Run with medianrl {sweep.medianrl}.")
    if counts[FAILED]:
        text = (
            f"{counted(counts[FAILED], 'run')} crashed. They count as failed seeds, and † marks a figure without them."
        )
        yield tag("p", text, class_="alert")
    if counts[PENDING]:
        yield tag("p", "This sweep is not finished: * marks a figure with seeds still to come.", class_="alert")
    if changes := sweep.changes():
        yield tag("p", f"‡ marks an outdated figure, with its curves: since then {changes} changed.", class_="alert")
    yield _note(
        f"A run's final return is {sweep.scored}."
        " A cell shows the interquartile mean over seeds and, in brackets, its 95% bootstrap interval"
        f" ({RESAMPLES:,} resamples)." + " With under five seeds, intervals are too narrow." * (len(sweep.seeds) < 5)
    )


def _shares(series: Series, tiles: Tiles) -> Iterable[Html]:
    yield _note("Bars are the 95% intervals. A point is left out where the rule is not applicable or has no result.")
    yield from _panels(series.matrices[0].rows, tiles, "Final return against the attackers' share")


def _matrix(matrix: Matrix, tiles: Tiles) -> Iterable[Html]:
    several, worst = len(matrix.attacks) > 1, {rule: matrix.worst(rule) for rule in matrix.rows}
    limits = " or ".join(dict.fromkeys(number(score.failed_below) for score in matrix.scores() if score.runs))
    if several:
        yield from (tag("h3", "Rule by attack"), _heat_map(matrix), tag("h3", "Under the worst attack"))
    yield _note(f"A seed fails if it crashes{f' or ends below {limits}' * bool(limits)}.")
    yield _figures((rule, *worst[rule], marks(*row)) for rule, row in matrix.rows.items())
    yield tag("h3", "Learning curves")
    yield _note("Lines are interquartile means, and bands hold the middle half of the seeds.")
    yield from _panels(matrix.rows, tiles, "Learning curves")
    if several:
        cells = [
            (rule, attack, score, marks(score))
            for rule, row in matrix.rows.items()
            for attack, score in zip(matrix.attacks, row, strict=True)
        ]
        yield tag("details", tag("summary", f"All {len(cells)} cells"), _figures(cells))


def _heat_map(matrix: Matrix) -> Html:
    span = matrix.span()

    def cell(score: Score, marks: str) -> Html:
        style = "background:{};color:{}".format(*shade(score, span))
        facts = score.cell.cause or " ".join([score.interval(), score.failures() and f"failed: {score.failures()}"])
        return tag("td", score.headline() + marks, tag("small", score.interval()), style=style, title=facts.strip())

    rows = ([rule, *(cell(*entry) for entry in matrix.entries(rule))] for rule in matrix.rows)
    return _table("heat worst" + " wide" * (len(matrix.headings) > _WIDE), ["", *matrix.headings], rows)


def _figures(entries: Iterable[tuple[str, str, Score, str]]) -> Html:
    rows = (
        [
            rule,
            attack,
            tag("td", tag("b", score.headline() + marks), " ", tag("small", score.interval())),
            number(score.worst_seed),
            tag("td", score.failures(), class_="bad" * bool(score.failed)),
        ]
        for rule, attack, score, marks in entries
    )
    return _table("list figures", ["", "attack", "final return", "worst seed", "failed seeds"], rows)


def _panels(rules: Iterable[str], tiles: Tiles, subject: str) -> Iterator[Html]:
    if not tiles:
        yield _note("Not drawn: the sweep has too many figures, rules or attacks.")
        return
    keys = []
    for index, rule in enumerate(rules):
        colour, dashes = line_style(index)
        pattern = " ".join(str(2 * length) for length in dashes) or "none"
        line = tag("path", d="M0 4h34", stroke=colour, stroke_width=2.5, stroke_dasharray=pattern)
        keys.append(tag("li", tag("svg", line, width=34, height=8, aria_hidden="true"), rule))
    yield tag("ul", *keys, class_="legend")
    sources = ((title, "data:image/png;base64," + base64.b64encode(png).decode()) for title, png in tiles)
    yield tag("div", *(tag("img", src=source, alt=f"{subject}: {title}") for title, source in sources), class_="tiles")


def _missing(sweep: Sweep) -> Iterator[Html]:
    if failures := sweep.failures():
        rows = [[each["cell"], ", ".join(map(str, each["seeds"])), each["cause"]] for each in failures]
        yield from (tag("h3", "Crashed"), _table("list prose", ["cell", "seeds", "cause"], rows))
    if rows := [[cell_name(cell.labels), cell.cause] for cell in sweep.cells if not cell.key]:
        summary = tag("summary", f"Not applicable (n/a): {counted(len(rows), 'cell')}")
        yield tag("details", summary, _table("list prose", ["cell", "why"], rows))


def _options(sweep: Sweep) -> Iterable[Html]:
    """Each option's values over the cells that run."""
    values: dict[str, dict[str, None]] = {}
    for cell in [cell for cell in sweep.cells if cell.key] or sweep.cells:
        for name, value in cell.options.items():
            values.setdefault(name, {})[str(value)] = None
    rows = [
        [name, " | ".join(found)] for name, found in values.items() if found.keys() - {"[]", "{}"} or name == "hidden"
    ]
    yield _table("list prose", ["option", "values"], [*rows, ["seeds", ", ".join(map(str, sweep.seeds))]])


def _table(kind: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Html:
    """A row starts with its heading. An entry that is markup is a whole cell."""
    head = tag("thead", tag("tr", *(tag("th", heading, scope="col") for heading in headings)))
    body = (
        tag(
            "tr", tag("th", first, scope="row"), *(each if isinstance(each, Html) else tag("td", each) for each in rest)
        )
        for first, *rest in rows
    )
    return tag("div", tag("table", head, tag("tbody", *body), class_=kind), class_="scroll", tabindex=0)


def _note(text: str) -> Html:
    return tag("p", text, class_="note")
