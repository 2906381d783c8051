"""Options and plans as people write them."""

import pytest

from sb3_ampo.experiments import plan
from sb3_ampo.experiments.options import parse_options, read_yaml
from sb3_ampo.experiments.plan import Agent, make_plan
from sb3_ampo.experiments.store import folder_name


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_as_people_save_it_equals_the_flags(encoding, tmp_path):
    text = "Env: cartpole-V1\r\nagents:\r\n  - AMPO learning_rate=3e-4 label=a\r\nTimesteps: 1e3\r\nfirst-seed: '7'\r\n"
    (tmp_path / "plan.yml").write_bytes(text.encode(encoding))
    flags = {"envs": ["CartPole-v1"], "agents": ["ampo learning_rate=0.0003 label=a"], "timesteps": 1000, "first_seed": 7}
    assert make_plan(read_yaml(tmp_path / "plan.yml")) == make_plan({}, flags)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: 1\nseeds: 2", "twice"),
        ("- ampo", "mapping"),
        ("seed: 1", "Did you mean 'seeds'"),
        ("envs: [a", "not valid YAML"),
        ("{env: CartPole-v1, agent: npg, timesteps: 50.000}", "50.000 is ambiguous"),
        ("env: CartPole-v1\nagent: npg\ntimesteps: 50,000", "50,000 is ambiguous"),
        ("env: CartPole-v1\nagent: npg\ntimesteps: 1.000.000", "got '1.000.000'"),
        ("agents:\n- ampo settings={a: 0, b: 1}", "in quotes"),
        ("env: CartPole-v1\nagent: npg\nseeds: 1:30", "got '1:30'"),
        ("env: CartPole-v1\nagents:\n- npg label=a: b", "in quotes"),
    ],
)
def test_bad_yaml(text, message, tmp_path):
    (tmp_path / "plan.yml").write_text(text)
    with pytest.raises(ValueError, match=message):
        make_plan(read_yaml(tmp_path / "plan.yml"))


@pytest.mark.parametrize("timesteps", ["01000000", "1,000,000", "1_000_000", "1e6"])
def test_numbers_are_read_as_people_mean_them(timesteps, tmp_path):
    text = f"env: CartPole-v1\nagent: npg gamma=1.000\nseeds: 010\nthreshold: 2.500\ntimesteps: {timesteps}"
    (tmp_path / "plan.yml").write_text(text)
    (cell,) = make_plan(read_yaml(tmp_path / "plan.yml"))
    assert (len(cell.runs), cell.runs[0].timesteps, cell.runs[0].options["gamma"], cell.threshold) == (10, 10**6, 1, 2.5)


@pytest.mark.parametrize(
    "typed",
    [
        "{averaging: 0, rate: 3e-4}",
        "{ averaging:0,rate:0.0003 }",
        "{averaging=0, rate = 3e-4}",
        '{"averaging": 0, "rate": 3E-4}',
        "dict(averaging=0, rate=3e-4)",
        '"dict(averaging=0, rate=3e-4)"',
    ],
)
def test_a_mapping_however_it_is_typed(typed):
    agent = Agent.parse(f"ampo settings={typed} replay_ratio=256", "defaults")
    assert agent.options == {"settings": {"averaging": 0, "rate": 3e-4}, "replay_ratio": 256}


def test_a_mapping_in_a_plans_agent_names_its_row_and_its_folder(tmp_path):
    lines = ["ampo settings={averaging: 0}", "ampo settings={averaging: 0.5} curiosity=0", "'ampo settings={a: 1, b: none}'"]
    (tmp_path / "plan.yml").write_text("agents:\n" + "".join(f"  - {line}\n" for line in lines))
    agents = [Agent.parse(text, "defaults") for text in read_yaml(tmp_path / "plan.yml")["agents"]]
    assert [agent.options["settings"] for agent in agents] == [{"averaging": 0}, {"averaging": 0.5}, {"a": 1, "b": None}]
    assert [agent.label for agent in agents] == [line.strip("'") for line in lines]
    assert folder_name(agents[0].label).startswith("ampo_settings=_averaging_0_")


def test_one_setting_leaves_the_zoo_configs_others(monkeypatch):
    monkeypatch.setattr(plan, "zoo_options", lambda *_: {"settings": {"a": 1, "b": 2}})
    assert Agent.parse("ampo settings={b: 0}", "zoo").options_for("CartPole-v1") == {"settings": {"a": 1, "b": 0}}


@pytest.mark.parametrize(
    "typed", ["{level: '007', on_call: 'true', cell_size: 1.500}", "dict(level='007', on_call='true', cell_size=1.500)"]
)
def test_quoted_text_stays_text(typed, tmp_path):
    expected = {"env_kwargs": {"level": "007", "on_call": "true", "cell_size": 1.5}}
    assert parse_options([f"env_kwargs={typed}"]) == expected
    (tmp_path / "plan.yml").write_text(f"agent: npg\nenv:\n  id: tests.support.run_envs:AnyOptions-v0\n  env_kwargs: {typed}")
    assert expected.items() <= make_plan(read_yaml(tmp_path / "plan.yml"))[0].runs[0].options.items()
