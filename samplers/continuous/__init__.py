"""What the samplers of continuous variables share: warm-up history, learnt directions, checks of settings."""
