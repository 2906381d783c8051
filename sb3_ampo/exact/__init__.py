"""The known-model case, in float64: tabular MDPs, exact iterations, and the theorems' constants and bounds."""

from sb3_ampo.exact.bounds import PremiseError, average_gap_bound, improvement_bound, last_gap_bound, npg_gap_bound
from sb3_ampo.exact.constants import bias_error, concentrability, initial_divergence, mismatch, relative_condition
from sb3_ampo.exact.generators import random_linear_mdp, random_mdp
from sb3_ampo.exact.iterations import Trace, ampo, npg
from sb3_ampo.exact.mdp import TabularMDP

__all__ = [
    "PremiseError",
    "TabularMDP",
    "Trace",
    "ampo",
    "average_gap_bound",
    "bias_error",
    "concentrability",
    "improvement_bound",
    "initial_divergence",
    "last_gap_bound",
    "mismatch",
    "npg",
    "npg_gap_bound",
    "random_linear_mdp",
    "random_mdp",
    "relative_condition",
]
