"""What a sweep measures and keeps, and how its report compares methods."""

import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import medianrl
from medianrl.experiments.benchmark import benchmark_design
from medianrl.experiments.charts import line_style, marker_outline
from medianrl.experiments.comparison import improvement
from medianrl.experiments.labels import for_figure, for_latex, for_page
from medianrl.experiments.statistics import score_cells

SMALL = {"hidden": [], "episodes": 4, "horizon": 60, "rounds": 10, "workers": 1}
MATHS = r"$\beta_1 = 10^{-2}$"


def claiming(view, claim):
    view.log("attacked", view.round)
    return [{"gradient": row, **({} if claim is None else {"mean_return": claim})} for row in view.own]


def fragile(run):
    return 1 / run.options.seed


def size(run):
    return {"size": np.linalg.norm(run.params), "return": 1}


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    claims = [{"label": str(claim), "attack": lambda view, x=claim: claiming(view, x)} for claim in (None, 1e9, -1e9)]
    methods = [{"label": "default"}, {"label": f"slow, {MATHS}", "step_size": 1e-4, "aggregator": "mean"}]
    methods.append({"label": "early", "algorithm": "ppo", "segment": 64, "epochs": 1, "target_return": 30})
    sites = [{"gravity": gravity} for gravity in (9, 30, 9, 1e4, 1e4)]
    options = SMALL | {
        "agents": 5,
        "byzantine": 2,
        "agent_env_args": sites,
        "seeds": 3,
        "level": 30,
        "metrics": [fragile, size],
    }
    out = tmp_path_factory.mktemp("swept")
    return medianrl.sweep(**options, grid={"attack": claims, "method": methods}, keep_policies=True, out=out)


def test_false_claims_leave_every_curve_and_score_unchanged(swept):
    for rows in (swept.results(), list(swept.curves())):
        true, high, low = (
            [repr({**row, "attack": 0, "seconds": 0, "policy_file": 0}) for row in rows if row["attack"] == claim]
            for claim in ("None", "1000000000.0", "-1000000000.0")
        )
        assert len(true) >= 9
        assert true == high == low


def test_the_results_follow_from_the_curves_and_the_policies(swept):
    loaded, cell = medianrl.load_sweep(swept.folder), {"attack": "None", "method": "default"}
    assert loaded.results() == swept.results()
    (row,), curve = (
        [row for row in rows if cell | {"seed": 1} == {name: row[name] for name in [*cell, "seed"]}]
        for rows in (loaded.results(), loaded.curves())
    )
    steps, returns = np.array(
        [(0, row["first_return"]), *((each["steps_done"], each["evaluation"]) for each in curve)]
    ).T
    assert row["area"] == pytest.approx((np.diff(steps) * (returns[1:] + returns[:-1]) / 2).sum() / steps[-1])
    assert row["steps_to_level"] == steps[returns >= 30][0]
    assert (row["attacked"], curve[3]["attacked"], row["bytes_sent"]) == (10, 4, 10 * 5 * 8 * (10 + 9))

    policy = loaded.load_policy(1, **cell)
    assert (row["size"], row["run_return"]) == (np.linalg.norm(policy.params), 1)
    run = medianrl.train(**SMALL | {"rounds": 1}, agents=3, agent_env_args=[{"gravity": g} for g in (9, 30, 9)], seed=1)
    sites = replace(run, policy=policy).evaluate().mean(axis=1)
    assert (row["return"], row["worst_agent"]) == (pytest.approx(sites.mean()), sites.min())


def test_evaluating_does_not_touch_the_training():
    plain, measured = medianrl.train(**SMALL), medianrl.train(**SMALL, evaluate_every=4, greedy=True)
    assert "evaluation" not in plain.metrics
    assert np.flatnonzero(np.isfinite(measured.metrics["evaluation"])).tolist() == [3, 7, 9]
    assert (plain.params.tobytes(), plain.metrics["steps"][-1]) == (
        measured.params.tobytes(),
        measured.metrics["steps"][-1],
    )


def test_the_probability_of_improvement_agrees_with_scipy():
    rng = np.random.default_rng(0)
    pairs = [(rng.integers(2, 9, 12).astype(float), rng.integers(0, 8, 9).astype(float)) for _ in range(2)]

    def chance(*samples, axis):
        return sum(stats.mannwhitneyu(*samples[k : k + 2], axis=axis, method="asymptotic")[0] for k in (0, 2)) / 216

    theirs = stats.bootstrap([*pairs[0], *pairs[1]], chance, method="percentile", rng=1, n_resamples=3000)
    ours = improvement(pairs)
    assert ours.probability == pytest.approx(chance(*pairs[0], *pairs[1], axis=0))
    assert ours[1:] == pytest.approx(theirs.confidence_interval, abs=0.02)


@pytest.mark.parametrize("text", [r"$\input{x}$", "$^^5cinput$", "$a%$", "$a}$", "$5 or $6", r"$\frac$", "$a_b_c$"])
def test_only_safe_maths_is_typeset(text):
    assert "$" not in re.sub(r"\\\$", "", for_latex(text) + for_figure(text))
    assert for_page(text) == text


def test_curves_differ_without_their_colours():
    assert len({(line_style(index)[1], marker_outline(index)) for index in range(40)}) == 40


def test_a_metric_that_raises_costs_only_its_own_value(swept, tmp_path):
    for row in medianrl.load_sweep(swept.folder).results():
        assert (row["status"], row["size"] > 0, row["fragile"]) == ("done", True, [None, 1, 0.5][row["seed"]])
        assert ("the metric fragile failed: ZeroDivisionError" in row["cause"]) == (row["seed"] == 0)
    with pytest.raises(medianrl.InputError, match="seed = 0 has no fragile"):
        medianrl.report(swept, score="fragile", out=tmp_path)


def test_a_metric_can_be_the_score(swept):
    scores = score_cells(swept.scored_by("size"), None)
    sizes = np.reshape([row["size"] for row in swept.results()], (-1, 3)).mean(axis=1)
    np.testing.assert_allclose([score.iqm for score in scores], sizes)
    assert scores[0].failed_below == pytest.approx((sizes.min() + sizes.max()) / 2, rel=0.01)
    assert {score.iqm for score in score_cells(swept.scored_by("run_return"), None)} == {1}
    with pytest.raises(medianrl.InputError, match="did you mean 'size'"):
        swept.scored_by("sise")


@pytest.mark.slow
def test_a_report_for_a_paper(swept, tmp_path):
    made = medianrl.report(swept, score="area", against="early", out=tmp_path)
    table, page = (tmp_path / "table.tex").read_text(), made.page.read_text("utf-8")
    assert (table.count(r"\begin{table}"), table.count(r"\label{tab:"), table.count(r"\textbf")) == (1, 1, 4)
    assert re.search(r"\ndefault & \\textbf", table)
    assert (MATHS in table, f'alt="{MATHS}"' in page, "aggregator = mean" in page) == (True, True, True)
    assert next(iter(made.comparison.ranking.items())) == ("default", 1)
    assert made.improvement[0]["probability"] == 1
    if shutil.which("pdflatex"):
        paper = (
            r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\input{appendix}\end{document}"
        )
        (tmp_path / "paper.tex").write_text(paper)
        log = subprocess.check_output(["pdflatex", "-halt-on-error", "paper"], cwd=tmp_path, stdin=subprocess.DEVNULL)
        assert b"Overfull" not in log


def test_the_benchmark_gives_your_rule_the_same_recipe():
    design = benchmark_design(["numpy:median(axis=0)", "krum"], {})
    cells = {tuple(level.label for level in cell.values()): design.options(cell) for cell in design.cells()}
    ours, yours = (cells["adaptive", "Pendulum", method] for method in ("krum", "numpy:median(axis=0)"))
    assert ours.without(["aggregator"]) == yours.without(["aggregator"])
    assert ("adaptive", "Pendulum", "krum (yours)") in cells
