"""The names and arguments that a release's manual shows, and no others. To remove one is a break for the changelog."""

import inspect
from pkgutil import resolve_name

import gymnasium as gym
import pytest

from sb3_ampo import AMPO, MDPO, NPGLogLinear

EVERY_AGENT = """
    step_size ent_coef normalize_advantage baseline state_weighting replay_size n_steps n_epochs batch_size learning_rate
    gamma gae_lambda n_bins policy_kwargs seed device tensorboard_log"""
NETWORKS = "replay_ratio curiosity settings mirror_map score_decay advantage_clip doubly_robust max_grad_norm"
POLICY_KWARGS = {
    "net_arch": [8],
    "activation_fn": resolve_name("torch.nn:Tanh"),
    "ortho_init": False,
    "critic": "dueling",
    "layer_norm": False,
    "normalize_observations": False,
    "optimizer_class": resolve_name("torch.optim:SGD"),
    "features_extractor_class": resolve_name("stable_baselines3.common.torch_layers:FlattenExtractor"),
}
METHODS = {
    "learn": (2, "reset_num_timesteps progress_bar use_masking"),
    "predict": (2, "state episode_start deterministic action_masks"),
    "action_probabilities": (2, "action_masks"),
    "save": (2, ""),
    "load": (2, "device"),
    "set_env": (2, ""),
    "set_random_seed": (2, ""),
    "save_replay_buffer": (2, ""),
    "load_replay_buffer": (2, ""),
}
# A name in sb3_ampo: how many arguments the manual gives it by position, `self` included, and which it gives by name.
CALLS = {
    "AMPO": (2, f"{EVERY_AGENT} {NETWORKS} action_weighting n_sampled_goal"),
    "MDPO": (2, f"{EVERY_AGENT} {NETWORKS}"),
    "NPGLogLinear": (2, f"{EVERY_AGENT} features oracle ridge first_action"),
    **{f"{agent}.{method}": call for agent in ("AMPO", "MDPO", "NPGLogLinear") for method, call in METHODS.items()},
    "AMPO.pretrain": (3, "action_masks n_steps rewards next_observations terminated truncated"),
    "BatchedEnv": (1, ""),
    "FlattenStructure": (1, ""),
    "GridExtractor": (1, "layer_norm"),
    "exact:TabularMDP": (0, "transitions rewards gamma start"),
    "exact:TabularMDP.from_env": (1, "gamma"),
    "exact:TabularMDP.to_env": (1, ""),
    "exact:TabularMDP.gap": (2, ""),
    "exact:random_mdp": (2, "seed"),
    "exact:random_linear_mdp": (3, "seed"),
    "exact:ampo": (2, "step_size n_iterations features mu rho ent_coef error persistent_error seed"),
    "exact:npg": (2, "step_size n_iterations"),
    "exact:average_gap_bound": (1, ""),
    "experiments.map_plots:plot_maps": (2, ""),
    "export:export_onnx": (2, "vec_normalize"),
    "features:JointFeatures": (0, "n_features"),
    "mirror_maps:make_mirror_map": (1, ""),
    "mirror_maps:MirrorMap.project": (2, "mask"),
    "mirror_maps:MirrorMap.h": (2, ""),
    "mirror_maps:MirrorMap.grad_h": (2, ""),
    "mirror_maps:MirrorMap.divergence": (3, ""),
    "mirror_maps:Tsallis": (1, ""),
    "mirror_maps.search:search_maps": (1, "n_pieces population n_generations"),
    "zoo:config_path": (1, ""),
    "zoo:register_algorithms": (0, ""),
}
MEMBERS = {
    "AMPO": "LITERAL",
    "MDPO": "LITERAL",
    "NPGLogLinear": "LITERAL",
    "exact": """mismatch concentrability relative_condition initial_divergence bias_error last_gap_bound npg_gap_bound
        improvement_bound PremiseError Trace""",
    "exact:TabularMDP": "values q_values optimal_policy optimal_value",
    "features": "StateFeatures",
    "mirror_maps": "Hyperbolic PiecewiseLinear",
    "mirror_maps:MirrorMap": "potential inverse slope integral shift accepts_numpy",
}
POLICY_METHODS = "forward predict_values get_distribution evaluate_actions extract_features scores scores_from"


def find(name):
    return resolve_name(f"sb3_ampo.{name}" if name[0].islower() else f"sb3_ampo:{name}")


@pytest.mark.parametrize("name", CALLS)
def test_a_documented_call_is_accepted(name):
    signature, (n_positional, keywords) = inspect.signature(find(name)), CALLS[name]
    bound = signature.bind(*range(n_positional), **dict.fromkeys(keywords.split())).arguments
    assert set(keywords.split()) <= set(bound)  # and none has fallen into **unknown


@pytest.mark.parametrize("name", MEMBERS)
def test_the_documented_members_are_there(name):
    assert [member for member in MEMBERS[name].split() if not hasattr(find(name), member)] == []


@pytest.mark.parametrize("agent", [AMPO, MDPO])
def test_the_documented_policies_take_their_arguments(agent):
    assert set(agent.policy_aliases) >= {f"{a}{b}Policy" for a in ("Mlp", "Cnn", "MultiInput") for b in ("", "Lstm")}
    env, memory = gym.make("CartPole-v1"), {"lstm_hidden_size": 4, "n_lstm_layers": 2}
    plain = agent("MlpPolicy", env, policy_kwargs=POLICY_KWARGS).policy
    recurrent = agent("MlpLstmPolicy", env, policy_kwargs=POLICY_KWARGS | memory).policy
    assert [name for name in POLICY_METHODS.split() if not hasattr(plain, name)] == []
    assert [name for name in ("remember", "advance", "scores_from") if not hasattr(recurrent, name)] == []


def test_npg_has_its_documented_policy():
    assert "LinearPolicy" in NPGLogLinear.policy_aliases
