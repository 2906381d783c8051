import pytest

from sb3_ampo.zoo import config_path
from sb3_ampo.zoo.configs import read_entry

CLEAN = "default:\n  n_timesteps: 1000\n  learning_rate: 0.0003\n  env_kwargs: {gravity: 10.0, name: '007'}\n"


def read(text, tmp_path):
    (tmp_path / "my.yml").write_bytes(text.encode())
    return read_entry(str(tmp_path / "my.yml"), "CartPole-v1", is_atari=False)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.0003", "3e-4").replace("10.0", "1e1").replace("1000", "1e3"),
        CLEAN.replace("default", "cartpole-V1").replace("learning_rate", "Learning-Rate"),
        "rate: &rate 3e-4\n" + CLEAN.replace("0.0003", "*rate"),
        CLEAN.replace("0.0003", "'0.0003'"),
        CLEAN + "# a\u00a0comment\twith odd spaces\n",
    ],
)
def test_a_config_as_people_type_it(text, tmp_path):
    assert read(text, tmp_path) == {"n_timesteps": 1000, "learning_rate": 3e-4, "env_kwargs": {"gravity": 10, "name": "007"}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ("# nothing yet\n", "is empty"),
        (CLEAN.replace("  l", "\tl"), "a tab on line 3"),
        (CLEAN.replace("  e", "\u00a0\u00a0e"), "a no-break space on line 4"),
        (CLEAN.replace(": 1000", ":\u00a01000"), "a no-break space on line 2"),
        (CLEAN.replace("  l", "l").replace("  e", "e"), "`learning_rate` must be an entry"),
        (CLEAN.replace("}", ""), "not valid YAML"),
        (CLEAN.replace("1000", "50.000"), "ambiguous"),
        (CLEAN.replace("default", "Acrobot-v1"), "no entry for CartPole-v1 or default"),
    ],
)
def test_a_bad_config_gives_one_line_with_the_file_and_the_cause(text, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"\A.*my\.yml.*{cause}.*\Z"):
        read(text, tmp_path)


def test_both_versions_of_taxi_share_an_entry():
    earlier, later, other = (read_entry(str(config_path("npg")), env, False) for env in ("Taxi-v3", "Taxi-v4", "Other-v0"))
    assert earlier == later != other
