"""A report's tables as LaTeX for a paper, and as plain text for a terminal."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from medianrl.experiments.comparison import Comparison
from medianrl.experiments.facets import WORST, Matrix, footnote_marks, footnotes
from medianrl.experiments.labels import for_latex
from medianrl.experiments.results import Sweep, counted
from medianrl.experiments.statistics import Score, format_number

_HEAD = "% Needs \\usepackage{booktabs}.\n\n"
_MOST_COLUMNS = 8
# In points: the width of an article's text, of the longest name, and of a character.
_PAGE, _NAMES, _CHARACTER = 345, 110, 4.3


def text_tables(matrices: Sequence[Matrix]) -> list[str]:
    """A line for each rule, with its score under the worst attack."""
    lines = []
    for matrix in matrices:
        lines += [matrix.title] * bool(matrix.title)
        width = max(map(cell_len, matrix.rows))
        for rule, row in matrix.rows.items():
            attack, score = matrix.worst(rule)
            under = f"worst attack: {attack}" if attack and len(row) > 1 else ""
            failed = score.failures() and f"failed seeds: {score.failures()}"
            facts = "  ".join(filter(None, [score.interval(), under, failed]))
            headline = score.headline() + footnote_marks(*row)
            lines.append(f"  {set_cell_size(rule, width)}  {headline:>7}  {facts}".rstrip())
    return lines + footnotes(*(score for matrix in matrices for score in matrix.scores()))


def text_ranking(matrices: Sequence[Matrix], comparison: Comparison) -> list[str]:
    """As Markdown, with each facet's score under the worst attack."""
    shown = matrices[:_MOST_COLUMNS]
    rows = [
        ["rank", "method", "share of the gain", *(_heading(matrix) for matrix in shown), f"beats {comparison.against}"]
    ]
    for rank, (rule, share) in enumerate(comparison.ranking.items(), 1):
        worst = [matrix.worst(rule)[1].headline() if rule in matrix.rows else "" for matrix in shown]
        chance = str(comparison.improvements.get((rule, comparison.against), ""))
        rows.append(
            ["", rule, "", *worst, chance] if share is None else [str(rank), rule, f"{share:.0%}", *worst, chance]
        )
    return markdown(rows)


def markdown(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return [f"| {' | '.join(map(set_cell_size, row, widths, strict=True))} |" for row in ruled]


def _heading(matrix: Matrix) -> str:
    labels = (label if isinstance(label, str) else f"{axis} = {label}" for axis, label in matrix.labels.items())
    return ", ".join(labels) or WORST


class _Entry(NamedTuple):
    text: str
    interval: str = ""
    value: float | None = None
    """The column's greatest is set in bold."""


_Column = tuple[str, list[_Entry]]


def _entry(score: Score, marks: str) -> _Entry:
    return _Entry(score.headline() + marks, score.interval(), score.iqm)


def _attack_columns(matrix: Matrix) -> list[_Column]:
    entries = zip(*(matrix.entries(rule) for rule in matrix.rows), strict=True)
    return [(name, [_entry(*each) for each in own]) for name, own in zip(matrix.headings, entries, strict=True)]


def _caption(sweep: Sweep, scores: Sequence[Score]) -> str:
    caption = f"{sweep.measure.capitalize()}, which is {sweep.scored}: the interquartile mean of"
    caption += f" {counted(len(sweep.seeds), 'seed')}, with its 95% bootstrap interval. The best is in bold."
    return caption + "".join(f" {note}." for note in footnotes(*scores))


def main_table(sweep: Sweep, matrices: Sequence[Matrix], comparison: Comparison) -> str:
    """A row for each method. The columns are the attacks, or with several facets the worst attack in each."""
    rules, caption = list(matrices[0].rows), _caption(sweep, [each for matrix in matrices for each in matrix.scores()])
    if len(matrices) == 1:
        columns = _attack_columns(matrices[0])
        columns = columns if len(columns) <= _MOST_COLUMNS else columns[:1]
        caption = f"{matrices[0].title}. " * bool(matrices[0].title) + caption
    else:
        columns = [(_heading(matrix), _attack_columns(matrix)[0][1]) for matrix in matrices]
        caption += " Each entry is for the worst attack." * any(len(matrix.attacks) > 1 for matrix in matrices)
    chances = [comparison.improvements.get((rule, comparison.against)) for rule in rules]
    if any(chances):
        entries = [_Entry(f"{each.probability:.2f}", each.interval()) if each else _Entry("") for each in chances]
        columns.append(("improvement", entries))
        caption += f" Improvement is the probability that a run beats a run of {comparison.against} in the same cell."
    return _HEAD + _table(caption, _label(sweep), rules, columns)


def appendix(sweep: Sweep, matrices: Sequence[Matrix]) -> str:
    """For each facet: the failures under the worst attack, and all its cells."""
    tables = []
    for number, matrix in enumerate(matrices, 1):
        rules, label = list(matrix.rows), f"{_label(sweep)}-{number}"
        caption = f"{matrix.title}. " * bool(matrix.title) + _caption(sweep, matrix.scores())
        worst, (first, *others) = [matrix.worst(rule) for rule in rules], _attack_columns(matrix)
        columns = [
            (WORST if others else "attack", [_Entry(attack) for attack, _ in worst]),
            ("return", first[1]),
            ("worst seed", [_Entry(format_number(score.worst_seed)) for _, score in worst]),
            ("failed seeds", [_Entry(score.failures()) for _, score in worst]),
        ]
        failing = f" A seed fails if it crashes or ends below {matrix.thresholds()}." * bool(matrix.thresholds())
        tables.append(_table(caption + failing, label, rules, columns))
        for part, block in enumerate(_blocks(rules, others), 1):
            tables.append(_table(caption, f"{label}-{part}", rules, block))
    return _HEAD + "\n".join(tables)


def _label(sweep: Sweep) -> str:
    return "tab:" + ("-".join(re.findall("[A-Za-z0-9]+", sweep.name)) or "sweep")


def _width(text: str) -> float:
    """A command of maths is about one character."""
    return _CHARACTER * cell_len(re.sub(r"\\[A-Za-z]+", "x", text)) + 6


def _blocks(rules: Sequence[str], columns: Sequence[_Column]) -> Iterator[list[_Column]]:
    """As many columns at a time as fit beside the names."""
    room, block, used = _PAGE - min(max(map(_width, rules)), _NAMES + 6), list[_Column](), 0.0
    for heading, entries in columns:
        width = max(_width(heading), *(_width(each.text) + 0.8 * _width(each.interval) for each in entries))
        if block and used + width > room:
            yield block
            block, used = [], 0.0
        block, used = [*block, (heading, entries)], used + width
    if block:
        yield block


def _cells(entries: Sequence[_Entry]) -> Iterator[str]:
    best = max((each.value for each in entries if each.value is not None), default=None)
    for text, interval, value in entries:
        is_best = value is not None and len(entries) > 1 and format_number(value) == format_number(best)
        shown, small = (for_latex(each) for each in (text, interval))
        if "$" not in text:  # a minus sign, where LaTeX would set a hyphen
            shown, small = (re.sub(r"(?<!\w)-(?=\d)", "$-$", each) for each in (shown, small))
        yield (rf"\textbf{{{shown}}}" if is_best else shown) + rf" {{\scriptsize {small}}}" * bool(interval)


def _table(caption: str, label: str, rules: Sequence[str], columns: Sequence[_Column]) -> str:
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}\setlength{\belowcaptionskip}{4pt}",
    ]
    lines += [rf"\caption{{{for_latex(caption)}}}", rf"\label{{{label}}}"]
    names = "l" if max(map(_width, rules)) <= _NAMES else f"p{{{_NAMES}pt}}"
    for index, block in enumerate(_blocks(rules, columns)):
        rows = [["", *(for_latex(heading) for heading, _ in block)]]
        rows += map(list, zip(map(for_latex, rules), *(_cells(entries) for _, entries in block), strict=True))
        head, *body = (" & ".join(row) + r" \\" for row in rows)
        lines += [r"\par\medskip"] * bool(index) + [rf"\begin{{tabular}}{{{names}{'r' * len(block)}}}", r"\toprule"]
        lines += [head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*lines, r"\end{table}", ""])
