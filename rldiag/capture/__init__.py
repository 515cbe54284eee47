"""Passive taps, the same for every framework. They hand evidence to a `Feed`, and know no check."""
