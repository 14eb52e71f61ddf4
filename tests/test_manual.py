"""The manual agrees with the code."""

import re
from pathlib import Path

import pytest

import medianrl
from medianrl.algorithms.catalogue import ALGORITHMS
from medianrl.options.schema import Options
from medianrl.storage.options_file import PRESETS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
OPTIONS = (ROOT / "docs/reference/options.md").read_text("utf-8")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def option_rows():
    """Each row of the tables of options, by the names of its columns."""
    rows = []
    for table in re.findall(r"^\| option \|.*?(?=\n\n)", OPTIONS, flags=re.MULTILINE | re.DOTALL):
        head, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
        rows += [dict(zip(head, cells, strict=True)) for cells in body]
    return rows


def test_the_tables_have_each_option_once():
    assert sorted(row["option"].strip("`") for row in option_rows()) == sorted(Options.model_fields)


def test_the_tables_give_the_defaults_of_the_schema():
    """A plain default comes first in its cell. An option whose default is None gets one from the others."""
    used, wrong = medianrl.train(workers=1, callback=lambda result: True).options, {}
    for row in option_rows():
        name, text = row["option"].strip("`"), re.sub(r"(?<=\d),(?=\d)|`", "", row["default"])
        default = Options.model_fields[name].default
        if isinstance(default, bool | int | float | str) and not text.startswith("["):
            published = [getattr(kind, "published", {}).get(name, default) for kind in ALGORITHMS.values()]
            values = {getattr(used, name), *published}
            words = {("on" if each else "off") if isinstance(each, bool) else each for each in values}
            first = re.split(r"[,;:]? |[,;:]$", text)[0]
            if (float(first) if re.fullmatch(r"[\d.]+", first) else first) not in words:
                wrong[name] = first, words
    assert wrong == {}


def test_the_tables_give_the_algorithms_of_each_option():
    for row in option_rows():
        if "of" in row:
            owners = {name for name, kind in ALGORITHMS.items() if row["option"].strip("`") in kind.own_options}
            assert set(re.findall(r"`(.*?)`", row["of"])) == owners, row["option"]


def test_the_documented_presets_are_the_shipped_ones():
    page = OPTIONS.partition("## Presets")[2]
    named = {name for row in page.splitlines() if row.startswith("| `") for name in row.split("|")[1].split("`")[1::2]}
    assert named - {"preset"} == PRESETS.keys()


def test_the_new_algorithm_learns():
    page, names = (ROOT / "docs/reference/plugins.md").read_text("utf-8").partition("## An algorithm")[2], {}
    exec(page.split("```python")[1].split("```")[0], names)
    run = names["run"]
    assert (run.options.optimizer, run.options.scale_observations) == ("sgd", True)
    assert run.metrics["return"][-1] > 2 * run.metrics["return"][0]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https://)([^)]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE) if anchor and target.exists() else []
        anchors = {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
        broken += [link] * (not target.exists() or anchor not in {"", *anchors})
    assert broken == []


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/*.*")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
