"""What an option of NPGLogLinear that is left at None means."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Defaults:
    rollout_size: int
    gamma: float
    ridge: float
    first_ent_coef: float
    last_ent_coef: float
    replayed_rollouts: int
    stray_share: float

    def ent_coef(self, progress_remaining: float) -> float:
        return self.last_ent_coef + (self.first_ent_coef - self.last_ent_coef) * progress_remaining**2


DIVERGENCE = 0.03
GENERAL = Defaults(
    rollout_size=512, gamma=0.99, ridge=3e-4, first_ent_coef=0.02, last_ent_coef=0.02, replayed_rollouts=0, stray_share=0
)
# A table learns of a state only by visiting it. So it explores widely at first, keeps what it saw, and has a ridge far
# below the weight of one visit.
TABLE = Defaults(
    rollout_size=1024, gamma=0.995, ridge=2e-6, first_ent_coef=1.0, last_ent_coef=0.02, replayed_rollouts=8, stray_share=0.005
)
