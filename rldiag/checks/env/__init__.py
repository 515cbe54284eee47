"""Checks of the env itself."""
