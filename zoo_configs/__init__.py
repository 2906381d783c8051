"""RL Zoo configs, installed as sb3_ampo.zoo_configs."""
