import json

import numpy as np
import pytest
import yaml
from matplotlib.figure import Figure
from scipy import special, stats

from sb3_ampo import AMPO
from sb3_ampo.cli.main import main
from sb3_ampo.experiments.map_plots import draw_maps
from sb3_ampo.experiments.map_search import verdict
from sb3_ampo.mirror_maps import make_mirror_map
from sb3_ampo.mirror_maps.search import search_maps
from tests.support.envs import Cue, build

SMALL = "--timesteps 64 --pieces 2 --population 5 --generations 1 --seeds 1 --first-seed 3 --test-seeds 2 --jobs 1"


def search(folder, *flags, agent="ampo n_steps=32"):
    return main(
        ["search", "--env", "tests.support.envs:Cue-v0", "--agent", agent, "--out", str(folder), *SMALL.split(), *flags]
    )


def test_the_search_finds_a_known_best_map_past_failures():
    asked = []

    def score(specs):
        asked.extend(specs)
        widths = np.array([make_mirror_map(spec).widths for spec in specs])
        return np.where(widths[:, 0] > 5, np.nan, -np.square(np.log(widths / [2.0, 0.1])).sum(1))

    scores = search_maps(score, n_pieces=2, population=10, n_generations=25)
    assert make_mirror_map(next(iter(scores))).widths == pytest.approx([2.0, 0.1], rel=0.03)
    assert asked[0] == "piecewise:0.693,0.693" and sorted(asked) == sorted(scores) and len(asked) <= 250
    assert min(scores.values()) == -np.inf


def test_the_verdict_pairs_the_seeds():
    rival = np.array([10.0, 500, -80, 3])
    found = rival + np.array([0.9, 1.3, 0.7, 1.1])
    low, high = stats.ttest_rel(found, rival).confidence_interval()
    assert verdict(found, rival) == f"better (+1, 95% interval {low:+.3g} to {high:+.3g})"
    assert verdict(rival, found).startswith("worse")
    assert verdict(found[::-1], rival).startswith("no clear difference")
    assert verdict([1, np.nan], [0, 0]).startswith("unknown")


def test_the_command_saves_a_map_that_a_config_can_name(tmp_path):
    assert search(tmp_path) == 0
    config = yaml.safe_load((tmp_path / "mirror_map.yml").read_text())
    assert repr(build(AMPO, Cue(), **config).policy.mirror_map) == config["mirror_map"]
    assert (tmp_path / "candidates.md").read_text().splitlines()[2].startswith(f"| {config['mirror_map']} |")
    assert (tmp_path / "mirror_map.png").read_bytes().startswith(b"\x89PNG")
    assert "on the fresh seeds 4 to 5" in (tmp_path / "summary.md").read_text()
    stored = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*.json")}
    runs = [json.loads(path.read_text())["settings"] for path in stored]
    assert sorted(run["seed"] for run in runs) == [3] * 5 + [4, 4, 5, 5]
    assert {run["options"]["mirror_map"] for run in runs if run["seed"] > 3} == {config["mirror_map"], "entropy"}
    assert search(tmp_path) == 0
    assert {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*.json")} == stored


@pytest.mark.parametrize(
    ("agent", "flags", "message"),
    [
        ("npg", [], "one of ampo, mdpo"),
        ("ampo Mirror-Map=l2", [], "leave them out"),
        ("ampo label=mine", [], "leave them out"),
        ("ampo", ["--pieces", "17"], "pieces"),
        ("ampo", ["--population", "4"], "population"),
        ("ampo", ["--generations", "1e9"], "the limit is"),
        ("ampo", ["--test-seeds", "1"], "test_seeds"),
    ],
)
def test_bad_searches_fail_before_any_run(agent, flags, message, tmp_path, capfd):
    assert search(tmp_path, *flags, agent=agent) == 2
    assert message in capfd.readouterr().err
    assert not list(tmp_path.glob("runs/*"))


def test_the_picture_of_entropy_is_exp_and_the_sigmoid():
    figure = Figure()
    draw_maps(figure, ["entropy"])
    (scores, masses), (gaps, worse) = (np.array(panel.lines[0].get_data()) for panel in figure.axes)
    np.testing.assert_allclose(masses, np.exp(scores))
    np.testing.assert_allclose(worse, special.expit(-gaps))
