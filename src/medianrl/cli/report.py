"""medianrl report"""

from typing import Any

from medianrl.cli.arguments import Parser
from medianrl.experiments.options import Reporting


def declare(parser: Parser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="a sweep's folder, finished or not")
    parser.add_options(Reporting)


def execute(arguments: dict[str, Any]) -> tuple[dict[str, Any], str]:
    from rich.cells import cell_len, set_cell_size

    from medianrl.experiments.facets import mark_notes, marks
    from medianrl.experiments.report import report

    made, lines = report(arguments.pop("folder"), **arguments), []
    for matrix in made.matrices:
        lines += [matrix.title] * bool(matrix.title)
        width = max(map(cell_len, matrix.rows))
        for rule, row in matrix.rows.items():
            attack, score = matrix.worst(rule)
            under = f"worst attack: {attack}" if attack and len(row) > 1 else ""
            failed = score.failures() and f"failed seeds: {score.failures()}"
            facts = "  ".join(filter(None, [score.interval(), under, failed]))
            lines.append(f"  {set_cell_size(rule, width)}  {score.headline() + marks(*row):>7}  {facts}".rstrip())
    lines += mark_notes(*(score for matrix in made.matrices for score in matrix.scores()))
    lines.append(f"a run's return is {made.scored}")
    data = {"page": str(made.page), "files": list(map(str, made.files)), "summary": made.summary, "scored": made.scored}
    return data, "\n".join([*lines, f"open {made.page}; the figures, table.tex and summary.csv are beside it"])
