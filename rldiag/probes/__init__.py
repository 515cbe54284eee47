"""Runs that rldiag drives itself: a model's dry run, and the gap between training and evaluation."""
