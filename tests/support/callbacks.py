"""Callbacks that look into a run."""

from stable_baselines3.common.callbacks import BaseCallback


class At(BaseCallback):
    """Calls a function of the model at each rollout's end, or at each step."""

    def __init__(self, rollout_end=None, step=None):
        super().__init__()
        self.rollout_end, self.step = rollout_end, step

    def _on_step(self):
        if self.step:
            self.step(self.model)
        return True

    def _on_rollout_end(self):
        if self.rollout_end:
            self.rollout_end(self.model)


class KeepBuffer(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.returns, self.advantages = self.model.rollout_buffer.returns.copy(), self.model.rollout_buffer.advantages.copy()
