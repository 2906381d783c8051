"""The default optimizer. An update has only a few gradient steps, and these go further than Adam's."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch as th

_COVARIANCE_MEMORY = 0.67  # the share kept at each refresh
_FIRST_REFRESH = 4
_EARLY_REFRESHES = 8  # after these the covariances change slowly, and all the upkeep is done less often
_LATE_SAMPLING = 3  # steps for each gradient that then enters the covariances


class Soap(th.optim.Optimizer):
    """Adam, run for each weight matrix in the eigenbases of its gradients' two covariances (SOAP; Vyas et al., 2024).

    Tensors that are not matrices get plain AdamW.

    :param refresh_interval: steps between renewals of the bases at first; later it is twice this
    :param max_side: a longer side of a matrix is rotated in blocks of this size, since the cost is cubic.
        With 0 nothing is rotated
    :param gain: Adam's moves add up over correlated inputs and rotated ones do not, so those are this many times as long
    """

    _prepared: "tuple[list[_FlatStep], ...]" = ()  # for the latest sets of weights, since the two fits take turns

    def __init__(
        self,
        params: Iterable[th.Tensor],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        refresh_interval: int = 32,
        max_side: int = 256,
        gain: float = 8.0,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "gain": gain}
        super().__init__(params, settings | {"refresh_interval": refresh_interval, "max_side": max_side})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with th.enable_grad():
            loss = None if closure is None else closure()
        step = self.prepare()
        with th.inference_mode():
            step()
        return loss

    def prepare(self) -> Callable[[], None]:
        """``step`` without its cost per call, to be called under ``inference_mode``.

        It holds for as long as the same weights have gradients, and the state is not loaded anew.
        """
        active = [(group, weight) for group in self.param_groups for weight in group["params"] if weight.grad is not None]
        steps = next((steps for steps in self._prepared if self._serves(steps, active)), None)
        if steps is None:
            alike = defaultdict(list)
            for group, weight in active:
                state = self._state_of(weight, group["max_side"])
                alike[id(group), weight.dtype, weight.device, int(state["step"])].append((group, weight))
            steps = [_FlatStep(pairs[0][0], [weight for _, weight in pairs], self.state) for pairs in alike.values()]
            self._prepared = (steps, *self._prepared[:1])

        def step() -> None:
            for flat_step in steps:
                flat_step()

        return step

    def _serves(self, steps: "list[_FlatStep]", active: list[tuple[dict[str, Any], th.Tensor]]) -> bool:
        held = {(id(step.group), id(mean)) for step in steps for mean in step.means}
        return held == {(id(group), id(self.state[weight].get("mean"))) for group, weight in active}

    def _state_of(self, weight: th.Tensor, max_side: int) -> dict[str, Any]:
        state = self.state[weight]
        if not state:
            state.update(step=th.zeros(()), mean=th.zeros_like(weight), square=th.zeros_like(weight))
        for side, size in zip(("left", "right"), weight.shape if weight.ndim == 2 and max_side else (), strict=False):
            if f"{side}_basis" not in state:
                # Whole blocks and a remainder, rather than equal ones, so that one more input changes little.
                width, n_blocks = min(size, max_side), math.ceil(size / max_side)
                state[f"{side}_covariance"] = weight.new_zeros(size, width)
                state[f"{side}_basis"] = th.eye(width).repeat(n_blocks, 1)[:size].to(weight)
                state.setdefault("n_steps", 0)
        return state


class _FlatStep:
    """Steps weights that share their settings and their step count. Their moments become views of one tensor."""

    def __init__(self, group: dict[str, Any], weights: list[th.Tensor], states: dict[th.Tensor, Any]) -> None:
        self.group, self.weights = group, weights
        self.mean, self.square = (th.cat([states[w][name].flatten() for w in weights]) for name in ("mean", "square"))
        self.gradient, self.move = th.zeros_like(self.mean), th.zeros_like(self.mean)
        self.count = states[weights[0]]["step"].to("cpu", copy=True)
        self.means, self.parts = self._views(self.mean), []
        others = map(self._views, (self.square, self.gradient, self.move))
        for weight, mean, square, gradient, move in zip(weights, self.means, *others, strict=True):
            state = states[weight]
            state.update(step=self.count, mean=mean, square=square)
            self.parts.append(
                _Rotated(weight, gradient, move, state, group) if "n_steps" in state else _Plain(weight, gradient, move)
            )

    def _views(self, flat: th.Tensor) -> list[th.Tensor]:
        pieces = flat.split([weight.numel() for weight in self.weights])
        return [piece.view(weight.shape) for piece, weight in zip(pieces, self.weights, strict=True)]

    def __call__(self) -> None:
        group = self.group
        for part in self.parts:
            part.read_gradient()
        beta1, beta2 = group["betas"]
        length = group["lr"] * self._adam(beta1, beta2, group["eps"])
        for weight in self.weights if group["weight_decay"] else ():
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        for part in self.parts:
            part.apply_move(-length)

    def _adam(self, beta1: float, beta2: float, eps: float) -> float:
        """Write Adam's direction into ``move``, and return its correction for bias. Torch's own costs more for each call."""
        count = self.count.add_(1).item()
        root = math.sqrt(1 - beta2**count)
        self.mean.lerp_(self.gradient, 1 - beta1)
        self.square.lerp_(self.gradient.square_(), 1 - beta2)
        th.div(self.mean, th.sqrt(self.square, out=self.move).add_(eps * root), out=self.move)
        return root / (1 - beta1**count)


class _Plain:
    """Takes one weight's gradient to Adam, and Adam's move back."""

    def __init__(self, weight: Any, gradient: th.Tensor, move: th.Tensor) -> None:
        self.weight, self.gradient, self.move = weight, gradient, move

    def read_gradient(self) -> None:
        self.gradient.copy_(self.weight.grad)

    def apply_move(self, length: float) -> None:
        self.weight.add_(self.move, alpha=length)


class _Rotated:
    """Takes one matrix's gradient into its eigenbases, and Adam's move back out."""

    def __init__(
        self, weight: Any, gradient: th.Tensor, move: th.Tensor, state: dict[str, Any], group: dict[str, Any]
    ) -> None:
        self.weight, self.state, self.group = weight, state, group
        self.left, self.right = _Side(state, "left", 0), _Side(state, "right", 1)
        halfway = th.zeros_like(move)  # rotated on the right alone
        self.rows = list(
            zip(*map(self.left.split, (halfway, gradient, move)), self.left.bases, self.left.inverses, strict=True)
        )
        self.columns = list(zip(self.right.split(halfway), self.right.bases, self.right.inverses, strict=True))

    def read_gradient(self) -> None:
        gradient = self.weight.grad
        self._keep_up(gradient)
        for block, (halfway, basis, _) in zip(self.right.split(gradient), self.columns, strict=True):
            th.mm(block, basis, out=halfway)
        for halfway, rotated, _, _, inverse in self.rows:
            th.mm(inverse, halfway, out=rotated)

    def apply_move(self, length: float) -> None:
        for halfway, _, move, basis, _ in self.rows:
            th.mm(basis, move, out=halfway)
        for block, (halfway, _, inverse) in zip(self.right.split(self.weight), self.columns, strict=True):
            block.addmm_(halfway, inverse, alpha=length * self.group["gain"])

    def _keep_up(self, gradient: th.Tensor) -> None:
        """Add the gradient to the covariances and renew the bases, each when it is due."""
        state, interval = self.state, self.group["refresh_interval"]
        state["n_steps"] += 1
        age = state["n_steps"] - _FIRST_REFRESH
        early = age <= _EARLY_REFRESHES * interval
        for side in (self.left, self.right):
            if early or age % _LATE_SAMPLING == 0:
                side.observe(gradient)
            if age % (interval if early else 2 * interval) == 0:
                side.refresh(state["mean"], state["square"])


class _Side:
    """One axis of a matrix. The state holds the square blocks of its covariance one above another, and its bases too."""

    def __init__(self, state: dict[str, Any], name: str, axis: int) -> None:
        covariance, basis = state[f"{name}_covariance"], state[f"{name}_basis"]
        self.axis, self.width = axis, basis.shape[1]
        self.covariances, self.bases = ([b[:, : len(b)] for b in whole.split(self.width)] for whole in (covariance, basis))
        self.inverses = [basis.T for basis in self.bases]

    def split(self, matrix: th.Tensor) -> tuple[th.Tensor, ...]:
        return matrix.split(self.width, self.axis) if len(self.bases) > 1 else (matrix,)

    def observe(self, gradient: th.Tensor) -> None:
        for covariance, block in zip(self.covariances, self.split(gradient), strict=True):
            covariance.addmm_(*((block.t(), block) if self.axis else (block, block.t())))

    def refresh(self, mean: th.Tensor, square: th.Tensor) -> None:
        for covariance, basis, *moments in zip(
            self.covariances, self.bases, self.split(mean), self.split(square), strict=True
        ):
            _refresh(covariance, basis, *(moment.movedim(self.axis, 1) for moment in moments))


def _refresh(covariance: th.Tensor, basis: th.Tensor, mean: th.Tensor, square: th.Tensor) -> None:
    """Renew a basis, and carry Adam's moments along their last axis over to it."""
    size = covariance.trace().item()
    if not 0 < size < th.inf:
        return
    # Distinct small values on the diagonal keep the solver converging where units are dead.
    jitter = th.linspace(1e-7, 2e-7, len(basis), device=basis.device).diag()
    renewed = th.linalg.eigh((covariance / size + jitter).double())[1].to(basis)
    change = basis.T @ renewed
    mean.copy_(mean @ change)
    square.copy_(square @ change**2)
    basis.copy_(renewed)
    covariance.mul_(_COVARIANCE_MEMORY).add_(1e-30)  # subnormal numbers are slow
