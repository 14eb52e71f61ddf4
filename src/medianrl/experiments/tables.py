"""A report's tables as LaTeX for a paper, and as plain text for a terminal."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size

from medianrl.experiments.facets import Matrix, footnote_marks, footnotes
from medianrl.experiments.results import Sweep, counted
from medianrl.experiments.statistics import Score, format_number

_ATTACKS_ACROSS = 4
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    # After \\ or \midrule, a bracket or a star would be read as an argument.
    | {character: "{" + character + "}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "†": r"\dag{}", "‡": r"\ddag{}"}
)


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


def escape(text: str) -> str:
    return " ".join(text.translate(_ESCAPES).split())


def latex_tables(sweep: Sweep, matrices: Sequence[Matrix]) -> str:
    tables = (table for matrix in matrices for table in _tables(matrix, sweep))
    return "% Needs \\usepackage{booktabs}.\n\n" + "\n".join(tables)


def _tables(matrix: Matrix, sweep: Sweep) -> Iterator[str]:
    caption = f"{matrix.title}. " * bool(matrix.title)
    caption += f"Final return, which is {sweep.scored}: the interquartile mean of {counted(len(sweep.seeds), 'seed')},"
    caption += " with its 95% bootstrap interval." + "".join(f" {note}." for note in footnotes(*matrix.scores()))

    rows = [["", "worst attack" if len(matrix.attacks) > 1 else "attack", "return", "worst seed", "failed seeds"]]
    for rule, row in matrix.rows.items():
        attack, score = matrix.worst(rule)
        figures = [
            _entry(score, footnote_marks(*row)),
            _signed(format_number(score.worst_seed)),
            escape(score.failures()),
        ]
        rows.append([escape(rule), escape(attack), *figures])
    limits = matrix.thresholds()
    yield _table(caption + f" A seed fails if it crashes or ends below {limits}." * bool(limits), "llrrr", rows)

    for first in range(0, len(matrix.attacks) if len(matrix.attacks) > 1 else 0, _ATTACKS_ACROSS):
        part = slice(first, first + _ATTACKS_ACROSS)
        rows = [["", *map(escape, matrix.attacks[part])]]
        rows += [
            [escape(rule), *(_entry(s, footnote_marks(s)) for s in row[part])] for rule, row in matrix.rows.items()
        ]
        yield _table(caption, "l" + "r" * len(matrix.attacks[part]), rows)


def _entry(score: Score, marks: str) -> str:
    interval = rf" {{\scriptsize {score.interval()}}}" if score.interval() else ""
    return _signed(score.headline() + escape(marks) + interval)


def _signed(figures: str) -> str:
    return figures.replace("-", "$-$")


def _table(caption: str, alignment: str, rows: list[list[str]]) -> str:
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    opening = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escape(caption)}}}",
    ]
    tabular = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule"]
    return "\n".join([*opening, *tabular, r"\end{tabular}", r"\end{table}", ""])
