"""The default optimizer."""

import pytest
import torch as th

from sb3_ampo.ampo.soap import Soap


def fit(optimizer_class, inputs, targets, n_steps, **settings):
    weight = th.zeros(targets.shape[1], inputs.shape[1], requires_grad=True)
    optimizer = optimizer_class([weight], **settings)
    for _ in range(n_steps):
        optimizer.zero_grad()
        loss = (inputs @ weight.T - targets).square().mean()
        loss.backward()
        optimizer.step()
    return weight.detach(), loss.item()


@pytest.fixture
def problem():
    """Least squares on strongly correlated inputs."""
    th.manual_seed(0)
    inputs = th.randn(200, 8) * th.logspace(0, -2, 8) @ th.linalg.qr(th.randn(8, 8))[0]
    return inputs, inputs @ th.randn(8, 3)


def test_without_rotation_it_is_adamw(problem):
    settings = {"lr": 0.01, "betas": (0.8, 0.95), "weight_decay": 0.5}
    found, expected = fit(Soap, *problem, 50, max_side=0, **settings)[0], fit(th.optim.AdamW, *problem, 50, **settings)[0]
    th.testing.assert_close(found, expected)


def test_it_fits_correlated_inputs_sooner_than_adam_at_any_rate(problem):
    best_adam = min(fit(th.optim.Adam, *problem, 200, lr=lr)[1] for lr in (0.01, 0.03, 0.1))
    assert fit(Soap, *problem, 200, lr=0.01)[1] < best_adam / 3


def test_dead_inputs_and_zero_gradients_stay_finite(problem):
    inputs, targets = problem
    weight, _ = fit(Soap, th.cat([inputs, inputs, 0 * inputs], 1), targets, 70, lr=0.01)
    assert weight.isfinite().all()
    assert not fit(Soap, inputs, 0 * targets, 10, lr=0.01)[0].any()


def test_a_refresh_carries_the_momentum_over():
    weight = th.zeros(3, 4, requires_grad=True)
    optimizer, momentum = Soap([weight], lr=0.1, refresh_interval=2), th.zeros(3, 4)
    for gradient in th.randn(9, 3, 4, generator=th.Generator().manual_seed(0)):
        weight.grad = gradient
        optimizer.step()
        momentum.lerp_(gradient, 0.1)
    state = optimizer.state[weight]
    assert not th.equal(state["right_basis"], th.eye(4))
    th.testing.assert_close(state["left_basis"] @ state["mean"] @ state["right_basis"].T, momentum)


def test_one_input_beyond_the_limit_changes_the_length_of_a_step_little():
    def step_length(n_inputs):
        weight = th.zeros(8, n_inputs, requires_grad=True)
        weight.grad = th.ones_like(weight)
        Soap([weight], lr=0.01).step()
        return weight.abs().mean().item()

    assert [step_length(n) for n in (128, 192, 256, 257)] == pytest.approx([0.08, 0.01 * 8**0.5, 0.01, 0.01], rel=1e-3)
