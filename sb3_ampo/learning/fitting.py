"""Running the networks over a batch: evaluation in chunks, and minibatch gradient steps."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch as th

from sb3_ampo.common.overrides import watches_steps
from sb3_ampo.learning.backprop import Backprop, Error, can_backprop
from sb3_ampo.learning.networks import ScaledMlp
from sb3_ampo.learning.randomness import permutation
from sb3_ampo.spaces.observations import count, n_entries, take

_CHUNK_ROWS, _CHUNK_ENTRIES = 1024, 2**22


def chunk_size(batch: Any) -> int:
    return min(_CHUNK_ROWS, -(-_CHUNK_ENTRIES // n_entries(batch)))


@th.no_grad()
def in_chunks(function: Callable[..., th.Tensor], *columns: Any) -> th.Tensor:
    """``function`` over all rows, a chunk at a time, so that activations stay small."""
    size = chunk_size(columns[0])
    chunks = [slice(start, start + size) for start in range(0, count(columns[0]), size)]
    return th.cat([function(*(take(column, rows) for column in columns)) for rows in chunks])


@dataclass
class Fitter:
    """Takes gradient steps on minibatches that cover ``n_samples`` rows, reshuffling at each pass over the data."""

    optimizer: th.optim.Optimizer
    n_samples: int
    batch_size: int
    max_grad_norm: float | None
    rng: np.random.Generator
    run_length: int = 1  # how many consecutive rows stay together

    def fit(self, loss: Callable[..., th.Tensor], *columns: Any) -> float:
        """Minimise ``loss(*minibatch)``, and return its mean over the steps."""

        def differentiate(*minibatch: Any) -> th.Tensor:
            value = loss(*minibatch)
            self._clear_gradients()
            value.backward()
            return value.detach()

        minibatches = (
            [take(column, rows) for column in columns]
            for order, ends in self._passes(columns[-1])
            for rows in order.tensor_split(ends)
        )
        return self._descend(differentiate, self.optimizer.step, minibatches)

    def regress(self, network: ScaledMlp, error: Error, *columns: th.Tensor) -> float:
        """``fit`` for a network whose inputs are the first column. It goes without autograd where that changes nothing."""
        if not can_backprop(network):
            return self.fit(lambda inputs, *rest: error(network(inputs), *rest)[0], *columns)
        self._clear_gradients()
        differentiate, optimizer = partial(Backprop(network), error), self.optimizer
        minibatches = (
            minibatch
            for order, ends in self._passes(columns[-1])
            for minibatch in zip(*(take(column.contiguous(), order).tensor_split(ends) for column in columns), strict=True)
        )
        prepared = optimizer.prepare() if hasattr(optimizer, "prepare") and not watches_steps(optimizer) else None
        # Another optimizer may make its state in a step, and tensors from inference mode could not be changed outside it.
        with th.inference_mode() if prepared else th.no_grad():
            return self._descend(differentiate, prepared or optimizer.step, minibatches)

    def _descend(self, differentiate: Callable[..., th.Tensor], step: Callable[[], Any], minibatches: Iterator[Any]) -> float:
        losses = []
        for minibatch in minibatches:
            losses.append(differentiate(*minibatch))
            if self.max_grad_norm is not None:
                th.nn.utils.clip_grad_norm_(self._weights(), self.max_grad_norm, foreach=True)
            step()
        return th.stack(losses).mean().item()

    def _passes(self, column: th.Tensor) -> Iterator[tuple[th.Tensor, list[int]]]:
        """For each pass over the data, the order of its rows, and where to cut that into minibatches."""
        # A last pass over a few rows would end the fit with its noisiest step.
        for done in range(0, max(self.n_samples - min(self.batch_size, len(column)) // 2, 1), len(column)):
            order = permutation(len(column), self.rng, column.device, self.run_length)[: self.n_samples - done]
            # Equal parts: a last minibatch of one row would get a full step of its own.
            n_batches = -(-len(order) // self.batch_size)
            yield order, [index * len(order) // n_batches for index in range(1, n_batches)]

    def _weights(self) -> list[th.Tensor]:
        return [weight for group in self.optimizer.param_groups for weight in group["params"]]

    def _clear_gradients(self) -> None:
        for weight in self._weights():
            weight.grad = None
