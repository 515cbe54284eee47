"""Experiments on an env, with no model."""
