"""Evidence from a Stable-Baselines3 model."""
