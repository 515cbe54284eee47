"""Are a rollout's advantages right, and if not, which mistakes reproduce them?"""
