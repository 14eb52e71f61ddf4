import csv
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import medianrl
from medianrl.core import source_files
from medianrl.experiments.design import read_design
from medianrl.experiments.keys import CellKeys
from medianrl.experiments.trials import check_cell
from medianrl.transport.portable import FileCache

TINY = {"hidden": [], "rounds": 3, "episodes": 4, "evaluation_episodes": 5, "seeds": 2, "workers": 1}
PLUG_INS = """
import os, pathlib, time
import scale

def flip(view):
    return -scale.SCALE * view.own

def raises(view):
    if not pathlib.Path("mended").exists():
        raise KeyError("=oops")
    return view.own

def dies(view):
    if not pathlib.Path("mended").exists():
        os._exit(7)
    return view.own

def hangs(view):
    while not pathlib.Path("mended").exists():
        pathlib.Path("hanging").touch()
        time.sleep(0.05)
    return view.own
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("plugs.py").write_text(PLUG_INS)
    Path("scale.py").write_text("SCALE = 2")
    yield
    for name in ("plugs", "scale"):
        sys.modules.pop(name, None)


def rows(path):
    with Path(path).open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def write_sweep(grid, **options):
    lines = [f"{name} = {json.dumps(value)}" for name, value in (TINY | options).items()]
    Path("s.toml").write_text("\n".join([*lines, "[grid]", grid]))


def key(**options):
    design = read_design(None, {"hidden": [], "byzantine": 2} | options)
    return CellKeys(design.asked)(check_cell(design.options({}), FileCache()))[0]


def interrupt(run):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_each_run_equals_train_then_evaluate():
    methods = [
        {"label": "ours"},
        {"label": "Krum, as published", "preset": "plain", "aggregator": "krum"},
        {"label": "lambda", "aggregator": lambda rows: np.median(rows, axis=0)},
    ]
    seen, grid = [], {"method": methods, "byzantine": [0, 3]}
    found = medianrl.sweep(**TINY | {"workers": 2, "seeds": [4, 9]}, grid=grid, out="out", callback=seen.append)
    assert [(each.done, each.total) for each in seen] == [(done, 12) for done in range(1, 13)]

    extras_off = {"momentum": 0, "scale_observations": False, "optimizer": "adam", "aggregator": "krum"}
    own = dict(
        zip((each["label"] for each in methods), [{}, extras_off, {"aggregator": "coordinate-median"}], strict=True)
    )
    results, curves = rows("out/results.csv"), rows("out/curves.csv")
    assert (len(results), len(curves)) == (12, 36)
    for index, row in enumerate(results):
        given = {"byzantine": int(row["byzantine"]), "seed": int(row["seed"]), **own[row["method"]]}
        run = medianrl.train(hidden=[], rounds=3, episodes=4, evaluate_every=3, **given)
        honest = run.metrics.get("honest_return", run.metrics["return"])
        assert (float(row["return"]), int(row["steps_done"])) == (run.evaluate(5).mean(), run.metrics["steps"][-1])
        assert [float(point["return"]) for point in curves[3 * index : 3 * index + 3]] == honest.tolist()
    assert medianrl.load_sweep("out").results() == found.results()


@pytest.mark.slow
def test_a_rule_that_cannot_meet_the_threat_is_not_applicable():
    grid = {"aggregator": ["bulyan", "krum", "mean"], "byzantine": [1, 3, 4]}
    results = medianrl.sweep(**TINY | {"seeds": 1}, grid=grid).results()
    skipped = {(row["aggregator"], row["byzantine"]): row for row in results if row["status"] != "done"}
    assert list(skipped) == [("bulyan", 3), ("bulyan", 4), ("krum", 4)]  # n >= 4f + 3, and n >= 2f + 3
    assert {(row["status"], row["return"]) for row in skipped.values()} == {("not-applicable", None)}
    assert "at most 3 of 10" in skipped["krum", 4]["cause"]
    assert not Path("runs").exists()


@pytest.mark.slow
def test_failed_runs_lose_no_others_and_are_tried_again(cli):
    write_sweep('attack = ["plugs:raises", "plugs:dies", "plugs:flip"]', byzantine=2, seeds=1)
    status, _, errors = cli("sweep", "s.toml")
    raised, died, done = rows("runs/s/results.csv")
    assert (status, raised["status"], died["status"], done["status"]) == (1, "failed", "failed", "done")
    assert ("=oops" in raised["cause"], "status 7" in died["cause"], "=oops" in errors) == (True, True, True)

    Path("mended").touch()
    status, out, _ = cli("sweep", "s.toml", "--json")
    assert (status, json.loads(out)["ran"], json.loads(out)["done"], rows("runs/s/results.csv")[2]) == (0, 2, 3, done)


@pytest.mark.slow
def test_a_killed_sweep_goes_on_and_leaves_no_process(cli):
    write_sweep('attack = ["sign-flip", "gaussian", "plugs:hangs"]', byzantine=2)
    with subprocess.Popen([sys.executable, "-m", "medianrl", "sweep", "s.toml"]) as process:
        while not Path("hanging").exists():
            assert process.poll() is None
            time.sleep(0.05)
        while medianrl.load_sweep("runs/s").counts()["done"] < 2:
            time.sleep(0.05)
        workers, second = psutil.Process(process.pid).children(), cli("sweep", "s.toml")
        process.kill()
    assert (second[0], "another process is writing" in second[2], len(workers)) == (2, True, 1)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in psutil.wait_procs(workers, 6)[1])

    with Path("runs/s/outcomes.jsonl").open("a") as journal:
        journal.write('{"key": "cut sho')
    Path("mended").touch()
    status, out, _ = cli("sweep", "s.toml", "--json")
    assert (status, json.loads(out)["ran"], medianrl.load_sweep("runs/s").counts()["done"]) == (0, 4, 6)


@pytest.mark.slow
def test_only_what_is_new_or_edited_runs_again():
    def runs(attacks, **changes):
        seen, grid = [], {"attack": attacks}
        medianrl.sweep(**TINY | {"seeds": 1} | changes, byzantine=2, grid=grid, out="out", callback=seen.append)
        return [(each.labels["attack"], each.seed) for each in seen]

    assert runs(["plugs:flip", "gaussian"]) == [("plugs:flip", 0), ("gaussian", 0)]
    assert runs([{"label": "renamed", "attack": "gaussian"}, "plugs:flip"], workers=2) == []
    Path("scale.py").write_text("SCALE = 30")
    assert runs(["plugs:flip", "gaussian"], seeds=2) == [("plugs:flip", 0), ("plugs:flip", 1), ("gaussian", 1)]
    same = medianrl.train(hidden=[], rounds=3, episodes=4, byzantine=2, attack=lambda view: -30 * view.own)
    assert float(rows("out/results.csv")[0]["return"]) == same.evaluate(5).mean()


def test_a_cells_key_follows_all_that_decides_its_result(monkeypatch):
    def attack(scale):
        return lambda view: scale * view.own

    def mdp(reward):
        Path("m.json").write_text(json.dumps({"start": [1], "transitions": [[[1], [1]]], "rewards": [[0, reward]]}))
        return key(env="m.json")

    assert key() == key(momentum=0.9, seed=3, workers=1)
    assert key(attack=attack(2)) == key(attack=attack(2))
    assert key(byzantine=0, attack="alie") == key(byzantine=0)
    keys = [
        key(),
        key(evaluation_episodes=6),
        key(greedy=True),
        key(rounds=4),
        key(preset="plain"),
        key(env_args={"gravity": 9}),
        mdp(1),
        mdp(2),
    ]
    keys += [key(attack=attack(2)), key(attack=attack(3)), key(attack=lambda view: 2 + view.own)]
    keys += [key(attack=attack(np.full(10, 2.0))), key(attack=attack(np.full(10, 3.0)))]
    keys += [key(attack=each) for each in (lambda view: view.own, lambda view: -view.own)]
    for name, changed in {"__version__": "99", "own_digest": lambda: b"edited"}.items():
        monkeypatch.setattr(f"medianrl.experiments.keys.{name}", changed)
        keys.append(key())
    assert len(set(keys)) == len(keys)


def test_a_file_that_only_an_entry_point_names_counts():
    Path("plugs.py").write_text('ENTRY_POINT = "scale:Env"\ndef flip(view): return -view.own')
    before = key(attack="plugs:flip")
    Path("scale.py").write_text("SCALE = 30")
    assert key(attack="plugs:flip") != before


def test_all_of_medianrls_source_counts(monkeypatch):
    shutil.copytree(Path(medianrl.__file__).parent, "copy", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(source_files, "__file__", "copy/core/source_files.py")
    before = key()
    Path("copy/experiments/trials.py").write_text("edited")
    assert key() != before


@pytest.mark.slow
def test_a_scripts_objects_are_known_again_by_the_next_process():
    script = """
import dataclasses, numba, medianrl
from medianrl.experiments.design import read_design
from medianrl.experiments.sweep import _check_cells

@dataclasses.dataclass
class Push:
    size: float
    def __call__(self, view):
        return view.own * (self.size if "a" in {"a", "b", "c", "d"} else 0)

def late(view):
    import scale
    return scale.SCALE * view.own

negate, SIZE = numba.njit(lambda x: -x), 2
attacks = [Push(2), late, lambda view: negate(view.own), lambda view: SIZE * view.own]
print(*(cell.key for cell in _check_cells(read_design(None, {"byzantine": 1, "grid": {"attack": attacks}}))[0]))
"""

    def keys(text, *words):
        Path("script.py").write_text(text)
        return subprocess.check_output([sys.executable, *words], input=text, text=True).split()

    first, piped = keys(script, "script.py"), keys(script, "-")
    Path("scale.py").write_text("SCALE = 30")
    assert keys(script, "-")[1] != piped[1]
    Path("scale.py").write_text("SCALE = 2")
    edited = keys("# a comment\n" + script.replace("-x), 2", "-x), 3"), "script.py")
    assert [one == other for one, other in zip(first, edited, strict=True)] == [True, True, True, False]
    Path("scale.py").write_text("SCALE = 30")
    assert keys(script, "script.py")[1] != first[1]


@pytest.mark.slow
def test_the_attackers_environments_are_not_scored():
    options = {"agents": 4, "agent_env_args": [{}, {"gravity": 12}, {}, {"force": -10}], "attack": "none"}
    threats = {"fixed": (1, "fixed", 3), "redrawn": (1, "redrawn", 4), "all": (4, "fixed", 4), "most": (3, "fixed", 1)}
    grid = {"threat": [{"label": name, "byzantine": n, "attackers": how} for name, (n, how, _) in threats.items()]}
    found = medianrl.sweep(**TINY | {"seeds": 1}, **options, greedy=True, grid=grid, out="out")
    returns = medianrl.train(hidden=[], rounds=3, episodes=4, byzantine=1, **options).evaluate(5, greedy=True)
    expected = [(returns[:scored].mean(), returns[:scored].std()) for *_, scored in threats.values()]
    assert [(row["return"], row["return_std"]) for row in found.results()] == expected
    assert "greedy policy, in the honest agents'" in medianrl.load_sweep("out").scored


@pytest.mark.slow
def test_results_stay_readable_until_they_are_replaced(cli, caplog):
    def sweep(**changes):
        grid = {"attack": ["plugs:flip", "gaussian"]}
        return medianrl.sweep(**TINY | {"seeds": 3, "grid": grid} | changes, byzantine=2, out="out")

    first = sweep().results()
    Path("scale.py").write_text("SCALE = -30")
    for replaced in (1, 2):
        shown = sweep(callback=interrupt).results()
        assert [row["status"] for row in shown] == ["done"] * replaced + ["outdated"] * (3 - replaced) + ["done"] * 3
        assert (shown[2]["return"], medianrl.load_sweep("out").results()) == (first[2]["return"], shown)
    assert "changed: the file scale.py;" in caplog.text
    assert rows("out/results.csv")[2]["cause"] == "from before a change to the file scale.py"
    assert [row["status"] for row in rows("out/curves.csv")].count("outdated") == 3
    status, out, _ = cli("report", "out", "--json")
    old, new = json.loads(out)["summary"]
    assert (status, old["outdated"], new["outdated"], old["finished"]) == (0, True, False, 3)
    assert old["iqm"] == pytest.approx(np.mean([row["return"] for row in first[:3]]))
    assert "the file scale.py changed" in Path("out/report/index.html").read_text("utf-8")

    whole = sweep().results()
    assert len(sweep(seeds=1, grid={"attack": ["gaussian"]}, callback=pytest.fail).results()) == 1
    assert [medianrl.load_sweep(each).results() for each in sorted(Path("out").glob("earlier-*"))] == [first, whole]
    assert sweep(callback=pytest.fail).results() == whole


@pytest.mark.slow
def test_a_sweep_of_format_1_keeps_its_meaning(caplog):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1/sweep", "out")
    journal = Path("out/outcomes.jsonl")
    journal.write_text('{"key":"cut by a ki\n' + journal.read_text())
    old = medianrl.load_sweep("out")
    assert ("in all agents'" in old.scored, "line 1 is cut" in caplog.text) == (True, True)
    grid = {"aggregator": ["geometric-median", "bulyan"], "byzantine": [1]}
    medianrl.sweep(agents=3, rounds=3, hidden=[], seeds=2, workers=1, grid=grid, out="out", callback=interrupt)
    new, kept, *_ = medianrl.load_sweep("out").results()
    assert (new["status"], kept["status"], kept["return"]) == ("done", "outdated", 42.42)
    assert "medianrl's version" in kept["cause"]
    earlier = medianrl.load_sweep("out/earlier-1")
    assert (earlier.scored, earlier.results()) == (old.scored, old.results())


@pytest.mark.slow
def test_damaged_files_are_refused_and_left_alone(cli):
    write_sweep("")
    assert cli("sweep", "s.toml")[0] == 0
    manifest, journal = Path("runs/s/sweep.json"), Path("runs/s/outcomes.jsonl")
    damages = [
        (manifest, lambda text: text[:-20], "sweep.json"),
        (manifest, lambda text: text.replace('"greedy": false,', ""), "checksum"),
        (journal, lambda text: text[:40] + text[text.index("\n") :], "line 1 is damaged"),
        (journal, lambda text: text.replace('"seed":1', '"seed":7'), "line 2 is damaged"),
    ]
    for file, damage, message in damages:
        whole = file.read_text()
        file.write_text(damage(whole))
        for words in (["sweep", "s.toml"], ["report", "runs/s"]):
            status, _, errors = cli(*words)
            assert (status, message in errors, file.read_text()) == (2, True, damage(whole))
        file.write_text(whole)
    journal.unlink()
    assert "outcomes.jsonl: missing" in cli("sweep", "s.toml")[2]
    assert [row["status"] for row in rows("runs/s/results.csv")] == ["done"] * 2


@pytest.mark.slow
def test_a_scripts_own_environments_need_no_main_guard():
    Path("script.py").write_text(f"""
import gymnasium, medianrl
from medianrl.compiled import CompiledEnv, Discrete

class Coin(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        return 0, {{}}
    def step(self, action):
        return 0, 3.0, True, False, {{}}

def double(x):
    return 2 * x

gymnasium.register("Coin-v0", "__main__:Coin")
compiled = CompiledEnv(lambda c, noise: (1.0,), lambda s, a, c, noise: (s, double(s[0]), 0.0), Discrete(2), 4)
print([row["return"] for row in medianrl.sweep(**{TINY}, grid={{"env": ["Coin-v0", compiled]}}).results()])
""")
    assert subprocess.check_output([sys.executable, "script.py"], text=True).strip() == "[3.0, 3.0, 8.0, 8.0]"


@pytest.mark.slow
def test_a_module_that_sweeps_when_imported_does_not_multiply():
    Path("eager.py").write_text(f"""
import medianrl
def flip(view):
    return -view.own
found = medianrl.sweep(**{TINY | {"seeds": 1}}, byzantine=1, attack="eager:flip")
print(found.failures()[0]["cause"])
""")
    assert '__name__ == "__main__"' in subprocess.check_output([sys.executable, "-c", "import eager"], text=True)


@pytest.mark.slow
def test_text_stays_text_in_a_spreadsheet():
    labels = ["=1+1", "+x", "-y", "@z", 'a,"b"\u00a0é']
    medianrl.sweep(**TINY, grid={"method": [{"label": label} for label in labels], "step_bonus": [-1]}, out="out")
    medianrl.report("out")
    for name in ("results.csv", "curves.csv", "report/summary.csv"):
        found = dict.fromkeys((row["method"], row["step_bonus"]) for row in rows(f"out/{name}"))
        assert list(found) == [(label, "-1.0") for label in ("'=1+1", "'+x", "'-y", "'@z", 'a,"b" é')]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ('agregator = ["mean"]', "did you mean 'aggregator'"),
        ('aggregator = ["mean", "krun"]', "did you mean 'krum'"),
        ('aggregator = ["bulyan"]\nbyzantine = [4]\nattack = ["gausian"]', "did you mean 'gaussian'"),
        ('aggregator = "mean"', "must be a list"),
        ("agents = []", "must be a list"),
        ("agents = [3, 3]", "lists 3 twice"),
        ("hidden = [16, 16]", "list of lists"),
        ("seed = [1, 2]", "above [grid]"),
        ('ray = ["auto"]', "cannot vary"),
        ('method = [{aggregator = "mean"}]', "needs a label"),
        ('method = [{label = "a", momentun = 0}]', "did you mean 'momentum'"),
        ('method = [{label = "a", gamma = 0.5}]\ngamma = [0.9]', "both set gamma"),
        (f"agents = {[*range(1, 200)]}\nrounds = {[*range(1, 200)]}", "at most 10,000 cells"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_refused_before_any_work(cli, grid, message):
    write_sweep(grid)
    status, _, errors = cli("sweep", "s.toml")
    assert (status, message in errors, errors.count("\n"), Path("runs").exists()) == (2, True, 1, False), errors


def test_a_folder_of_other_files_is_left_alone(cli):
    write_sweep("")
    assert cli("sweep", "s.toml", "--out", ".")[0] == 2
    assert not Path("sweep.json").exists()


ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "file", ["examples/methods.toml", "examples/rules-by-attacks.toml", "benchmarks/thousand.toml"]
)
def test_the_shipped_sweeps_run(file):
    counts = medianrl.sweep(ROOT / file, rounds=1, episodes=2, seeds=1, evaluation_episodes=1, workers=1).counts()
    assert (counts["done"] > 10, counts["failed"], counts["pending"]) == (True, 0, 0)
