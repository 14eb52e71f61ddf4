import csv
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fontTools.ttLib import TTFont
from matplotlib import font_manager
from matplotlib.image import imread
from playwright.sync_api import sync_playwright
from scipy import stats

import medianrl
from medianrl.experiments.charts import draw_curves, draw_shares
from medianrl.experiments.facets import arrange
from medianrl.experiments.labels import for_latex
from medianrl.experiments.results import Outcome
from medianrl.experiments.statistics import bootstrap_interval, curve_band, score_cells
from medianrl.options.schema import Options
from medianrl.training import figures

HOSTILE = r"<img src=x onerror=alert(1)> $\frac & 5% _#{"


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    def crashes(view):
        raise RuntimeError("</td><script>alert(2)</script>")

    grid = {
        "aggregator": ["geometric-median", {"label": HOSTILE, "aggregator": "mean"}, "krum"],
        "attack": ["sign-flip(scale=10)", "gaussian", {"label": "crashes", "attack": crashes}],
        "byzantine": [2, 4],
    }
    out = tmp_path_factory.mktemp("swept")
    return medianrl.sweep(
        hidden=[], rounds=25, episodes=8, seeds=5, evaluation_episodes=10, grid=grid, out=out, workers=1
    )


@pytest.fixture(scope="module")
def made(swept):
    return medianrl.report(swept.folder, failed_below=200)


def finals(swept, rule, attack, byzantine):
    cell = {"aggregator": rule, "attack": attack, "byzantine": byzantine}
    return np.array([row["return"] for row in swept.results() if cell.items() <= row.items()])


@pytest.mark.slow
def test_the_summary_agrees_with_the_results(swept, made):
    assert len(made.summary) == 18
    for row in made.summary:
        returns = finals(swept, row["aggregator"], row["attack"], row["byzantine"])
        if (row["aggregator"], row["byzantine"]) == ("krum", 4):
            assert (row["iqm"], row["failed_share"], "at most 3" in row["cause"]) == (None, None, True)
        elif row["attack"] == "crashes":
            assert (row["iqm"], row["failed_share"], row["crashed"]) == (None, 1, 5)
        else:
            assert row["iqm"] == pytest.approx(stats.trim_mean(returns, 0.25))
            assert (row["worst_seed"], row["failed_share"]) == (returns.min(), (returns < 200).mean())
            assert returns.min() <= row["low"] <= row["iqm"] <= row["high"] <= returns.max()
    with made.page.with_name("summary.csv").open(encoding="utf-8") as stream:
        assert [row["iqm"] for row in csv.DictReader(stream)] == [str(row["iqm"] or "") for row in made.summary]


def test_intervals_agree_with_scipy():
    values = np.random.default_rng(1).gamma(2, 100, 20)

    def trimmed(sample, axis):
        return stats.trim_mean(sample, 0.25, axis)

    theirs = stats.bootstrap([values], trimmed, method="percentile", rng=2).confidence_interval
    assert bootstrap_interval(values) == pytest.approx(theirs, rel=0.03)
    assert bootstrap_interval(values) == bootstrap_interval(values[::-1])


def test_a_run_that_stops_early_stays_in_the_band():
    band = curve_band([(np.array([1, 2]), np.array([0.0, 8])), (np.array([1, 2, 3]), np.array([4, np.nan, 0]))])
    assert [each.tolist() for each in band] == [[1, 2, 3], [2, 6, 4], [1, 5, 2], [3, 7, 6]]


def test_figures_draw_the_results(swept):
    matrices, (series,) = arrange(swept.axes, score_cells(swept, None))
    worst, flip, *_ = draw_shares(series, swept).figure.axes
    attacks = ("sign-flip(scale=10)", "gaussian")
    expected = [[stats.trim_mean(finals(swept, HOSTILE, each, liars), 0.25) for liars in (2, 4)] for each in attacks]
    np.testing.assert_allclose(flip.lines[1].get_data(), [[20, 40], expected[0]])
    np.testing.assert_allclose(worst.lines[1].get_ydata(), np.min(expected, axis=0))
    assert np.isnan(flip.lines[2].get_ydata()).tolist() == [False, True]

    panel = draw_curves(matrices[0], "episodes").figure.axes[0]
    runs = [swept.outcome(swept.cells[0], seed) for seed in swept.seeds]
    (rounds,) = np.nonzero(np.isfinite(runs[0].curve["evaluation"]))
    curves = [[run.figures["first_return"], *run.curve["evaluation"][rounds]] for run in runs]
    assert len(rounds) == 20
    np.testing.assert_allclose(panel.lines[0].get_data(), [[0, *8 * (rounds + 1)], stats.trim_mean(curves, 0.25)])
    assert len(panel.collections) == 3


def test_figures_are_written_for_print(made):
    stems = {
        "share",
        "improvement",
        *(f"{kind}-byzantine-{liars}" for kind in ("curves", "heatmap") for liars in (2, 4)),
    }
    assert {file.stem for file in made.files if file.suffix == ".png"} == stems
    for stem in stems:
        pdf = made.page.with_name(f"{stem}.pdf").read_bytes()
        assert (pdf[:4], b"/Type3" in pdf, imread(made.page.with_name(f"{stem}.png")).std() > 0) == (
            b"%PDF",
            False,
            True,
        )


def test_latex_keeps_labels_as_text(made):
    assert for_latex(r"[a]_b & 5% \input{x} $^~#") == (
        r"{[}a{]}\_b \& 5\% \textbackslash{}input\{x\} \$\textasciicircum{}\textasciitilde{}\#"
    )
    tables = re.findall(
        r"\\begin{tabular}{(?:l|p{\d+pt})(r+)}\n(.*?)\\end", made.page.with_name("table.tex").read_text("utf-8"), re.S
    )
    assert tables
    for columns, body in tables:
        lines = [line for line in body.splitlines() if line.endswith(r"\\")]
        assert [len(re.split(r"(?<!\\)&", line)) for line in lines] == [1 + len(columns)] * 4
        assert lines[2].startswith(for_latex(HOSTILE))


@pytest.mark.slow
def test_missing_seeds_are_marked(swept, tmp_path):
    first, second = (cell.key for cell in swept.cells[:2])
    outcomes = swept.outcomes | {(first, 0): Outcome("failed", cause="lost")}
    del outcomes[second, 4]
    partial = replace(swept, outcomes=outcomes)
    two, four = arrange(swept.axes, score_cells(partial, -1))[0]
    assert [matrix.entries("geometric-median")[1][1] for matrix in (two, four)] == ["†", "*"]
    assert two.rows["geometric-median"][0].failures() == "20% (1 of 5, 1 crashed)"
    unstarted = replace(swept, outcomes={}, cells=swept.cells[::2])
    assert "not finished" in medianrl.report(unstarted, out=tmp_path).page.read_text("utf-8")


@pytest.mark.slow
def test_a_report_replaces_only_its_own_files(cli):
    medianrl.sweep(env="bandit", rounds=1, seeds=1, out="one")
    assert cli("report", "one")[0] == 0
    Path("one/report/notes.txt").write_text("mine")
    status, out, _ = cli("report", "one", "--json", "--x-axis", "steps")
    assert (status, len(json.loads(out)["summary"]), Path("one/report/notes.txt").read_text()) == (0, 1, "mine")
    assert [cli("report", *words)[0] for words in (["one", "--out", "."], ["."], ["nowhere"])] == [2, 2, 2]
    Path("one/sweep.json").write_text('{"format": 99}')
    assert "upgrade medianrl" in cli("report", "one")[2]


@pytest.mark.slow
def test_labels_get_a_font_that_has_them_or_a_message(swept, tmp_path, monkeypatch, caplog):
    def drawn(label, *installed):
        monkeypatch.setattr(font_manager, "findSystemFonts", lambda: installed)
        figures._fonts_for.cache_clear()
        caplog.clear()
        cell = replace(swept.cells[0], labels=swept.cells[0].labels | {"aggregator": label})
        page = medianrl.report(replace(swept, cells=[cell], axes=swept.axes[:2]), out=tmp_path / "report").page
        return imread(next(page.parent.glob("heatmap*.png")))

    manager = font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", [font for font in manager.ttflist if "mpl-data" in font.fname])
    font = TTFont(font_manager.findfont("DejaVu Sans"))  # made into one that draws 中 as it draws X
    for table in font["cmap"].tables:
        table.cmap = {ord("中"): "X"} if table.isUnicode() else {}
    for name in font["name"].names:
        name.string = "Middle"
    font.save(file := str(tmp_path / "middle.ttf"))

    boxes = drawn("中")
    assert caplog.text.count("no installed font has '中'") == 1
    glyphs = drawn("中", file)
    assert "no installed font" not in caplog.text
    assert np.array_equal(glyphs, drawn("X"))
    assert not np.array_equal(glyphs, boxes)
    figures.learning_curve(Options(env="倒立"), {}).savefig(tmp_path / "curve.png")
    assert "no installed font has '倒立'" in caplog.text


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("chromium") or "CI" in os.environ), reason="no chromium on PATH")
def test_the_page_in_a_browser(swept, made, tmp_path):
    alone, events = Path(shutil.copy(made.page, tmp_path)).as_uri(), []
    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium") or "chromium", args=offline)
        page = browser.new_page()
        for event in ("console", "dialog", "pageerror"):
            page.on(event, lambda happening: events.append(happening))
        page.on("request", lambda request: events.append(request.url))
        page.goto(alone)
        assert page.locator("script").count() == 0
        assert page.eval_on_selector_all("img", "images => images.map(each => each.naturalWidth)") == [640] * 10

        median, mean, krum = (row.locator("th, td") for row in page.locator(".heat").last.locator("tbody tr").all())
        assert krum.all_inner_texts() == ["krum", *["n/a"] * 4]
        label, _, _, gaussian, crashed = mean.all_inner_texts()
        assert (label, crashed) == (HOSTILE, "crashed")
        expected = stats.trim_mean(finals(swept, HOSTILE, "gaussian", 4), 0.25)
        assert float(gaussian.split()[0]) == pytest.approx(expected, rel=0.01)
        colours = [
            row.nth(3).evaluate("cell => getComputedStyle(cell).backgroundColor") for row in (median, mean, krum)
        ]
        assert len(set(colours)) == 3

        page.get_by_role("link", name="Runs without a result").click()
        assert page.get_by_text("<script>alert(2)</script>").first.is_visible()
        reason = page.get_by_text("at most 3 of 10").first
        assert not reason.is_visible()
        page.get_by_text("Not applicable (n/a): 3 cells").click()
        assert reason.is_visible()

        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        browser.close()
    assert events == [alone]
