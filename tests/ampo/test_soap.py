"""The default optimizer."""

import math
from copy import deepcopy

import pytest
import torch as th

from sb3_ampo.ampo.soap import Soap


def fit(optimizer_class, inputs, targets, n_steps, transposed=False, **settings):
    shape = targets.shape[1], inputs.shape[1]
    weight = (th.zeros(shape[::-1]).T if transposed else th.zeros(shape)).requires_grad_()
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


@pytest.mark.parametrize("max_side", [0, 3, 256])
def test_a_transposed_weight_takes_the_same_steps(problem, max_side):
    usual, transposed = (fit(Soap, *problem, 3, flag, lr=0.01, max_side=max_side)[0] for flag in (False, True))
    assert not transposed.is_contiguous()
    th.testing.assert_close(transposed, usual)


def test_a_closure_gives_the_gradient_and_the_loss():
    weight = th.ones(2, 2, requires_grad=True)

    def closure():
        (loss := weight.sum()).backward()
        return loss

    with th.no_grad():
        assert Soap([weight], lr=0.01).step(closure).item() == 4
    th.testing.assert_close(weight.detach(), th.full((2, 2), 1 - 8 * 0.01))


def take_steps(optimizer, weight, gradients):
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()


@pytest.mark.parametrize("max_side", [3, 256])
def test_a_refresh_carries_the_momentum_over(max_side):
    weight, gradients = th.zeros(5, 7, requires_grad=True), th.randn(30, 5, 7, generator=th.Generator().manual_seed(0))
    take_steps(optimizer := Soap([weight], lr=0.1, refresh_interval=2, max_side=max_side), weight, gradients)
    state = optimizer.state[weight]
    left, right = (
        th.block_diag(*(block[:, : len(block)] for block in state[name].split(max_side)))
        for name in ("left_basis", "right_basis")
    )
    assert not th.equal(right, th.eye(7))
    momentum = th.einsum("t,tij->ij", 0.1 * 0.9 ** th.arange(29, -1, -1), gradients)
    th.testing.assert_close(left @ state["mean"] @ right.T, momentum)


def test_loading_a_state_takes_the_optimizer_back():
    weight, gradients = th.zeros(5, 7, requires_grad=True), th.randn(20, 5, 7, generator=th.Generator().manual_seed(0))
    take_steps(optimizer := Soap([weight], lr=0.1, refresh_interval=4, max_side=4), weight, gradients[:10])
    saved, start = deepcopy(optimizer.state_dict()), weight.detach().clone()
    take_steps(optimizer, weight, gradients[10:])
    end, weight.data = weight.detach().clone(), start
    optimizer.load_state_dict(saved)
    take_steps(optimizer, weight, gradients[10:])
    assert th.equal(weight, end)


def test_weights_that_sit_out_some_steps_keep_their_own_counts():
    def final_weights(optimizer_class):
        generator, weights = th.Generator().manual_seed(0), [th.zeros(3, requires_grad=True) for _ in range(3)]
        optimizer = optimizer_class(weights, lr=0.1, betas=(0.9, 0.99))
        for step in range(12):
            for period, weight in enumerate(weights, 1):
                weight.grad = None if step % period else th.randn(3, generator=generator)
            optimizer.step()
        return weights

    th.testing.assert_close(final_weights(Soap), final_weights(th.optim.Adam))


def progress(n_inputs, n_units):
    """How far 20 steps bring the logarithm of the loss down, on inputs that have a few common causes."""
    generator = th.Generator().manual_seed(0)
    causes, mixing, noise, truth = (
        th.randn(shape, generator=generator) for shape in [(256, 12), (12, 1000), (256, 1000), (12, 257)]
    )
    inputs = (causes @ mixing / 12**0.5 + 0.1 * noise)[:, :n_inputs] / n_inputs**0.5
    targets = causes @ truth[:, :n_units] / n_units**0.5
    return -math.log(fit(Soap, inputs, targets, 20, lr=0.002)[1] / targets.square().mean().item())


@pytest.mark.parametrize(("shape", "neighbour"), [((256, 8), (255, 8)), ((257, 8), (256, 8)), ((32, 257), (32, 256))])
def test_one_more_input_or_unit_changes_the_rate_of_learning_little(shape, neighbour):
    assert progress(*shape) == pytest.approx(progress(*neighbour), rel=0.15)


@pytest.mark.parametrize("n_inputs", [256, 400, 1000])
def test_a_layer_with_many_inputs_keeps_the_gain(n_inputs):
    assert 0.8 < progress(n_inputs, 8) / progress(128, 8) < 4
