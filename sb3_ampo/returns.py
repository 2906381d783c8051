"""Multi-step returns, as scans over transitions laid end to end."""

import torch as th


def reverse_scan(terms: th.Tensor, carries: th.Tensor) -> th.Tensor:
    """x[t] = terms[t] + carries[t] · x[t + 1], in log₂(longest run) vectorised passes instead of a loop over t."""
    totals, carries = terms.clone(), carries.to(terms.dtype, copy=True)
    reach = 1
    while reach < len(totals) and carries[:-reach].any():
        totals[:-reach] += carries[:-reach] * totals[reach:]
        carries[:-reach] = carries[:-reach] * carries[reach:]
        reach *= 2
    return totals


def lambda_returns(
    rewards: th.Tensor, discounts: th.Tensor, next_values: th.Tensor, baselines: th.Tensor, traces: th.Tensor
) -> th.Tensor:
    """G[t] = r[t] + γ[t]·(V(s[t+1]) + c[t]·(G[t+1] − b[t+1])). All arguments have shape (transitions,).

    With b = V(s) and c = λ this is the TD(λ) return of GAE. With b = Q(s, a) and c = λ·min(1, π/μ) it is Retrace.

    :param discounts: γ, or 0 where the episode terminated
    :param traces: c for the following transition, or 0 where none follows
    """
    return baselines + reverse_scan(rewards + discounts * next_values - baselines, discounts * traces)


def retrace_cuts(log_ratios: th.Tensor, power: float = 1.0) -> th.Tensor:
    """Retrace's min(1, π/μ) for the transition that follows each one (Munos et al., 2016), raised to a power."""
    return (power * log_ratios.clamp(-1e30, 0)).exp().roll(-1)
