"""What the agents make of action spaces, observation spaces, masks and vector envs."""
