"""What the agents share: spaces, the policy head, rollouts, step control and saving."""
