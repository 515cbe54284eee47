"""Checks on targets that bootstrap from a later observation, read at the loss."""
