"""Generators of our own, which an env that seeds the global ones cannot reach."""

import numpy as np
import torch as th


def make_generator(seed: int | None) -> np.random.Generator:
    """Without a seed it starts from one draw of torch's generator, so a script that seeds torch stays repeatable."""
    return np.random.default_rng(int(th.randint(2**62, ())) if seed is None else seed)


def uniform_like(tensor: th.Tensor, rng: np.random.Generator) -> th.Tensor:
    """Draws from [0, 1)."""
    return th.rand_like(tensor) if _is_traced() else th.as_tensor(rng.random(tensor.shape, np.float32)).to(tensor)


def normal_like(tensor: th.Tensor, rng: np.random.Generator) -> th.Tensor:
    return th.randn_like(tensor) if _is_traced() else th.as_tensor(rng.standard_normal(tensor.shape, np.float32)).to(tensor)


def _is_traced() -> bool:
    """A traced graph must draw its own numbers, since ours would be frozen into it."""
    return th.jit.is_tracing() or th.compiler.is_compiling()


def permutation(n: int, rng: np.random.Generator, device: th.device, run_length: int = 1) -> th.Tensor:
    """0 to n − 1 in a random order that keeps runs of ``run_length`` together."""
    order = rng.permutation(-(-n // run_length))
    if run_length > 1:
        order = (order[:, None] * run_length + np.arange(run_length)).ravel()
        order = order[order < n]
    return th.as_tensor(order, device=device)
