"""Taps on torch itself."""
