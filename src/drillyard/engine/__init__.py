"""Sampling and log-probabilities, over a prefix tree or a plain padded batch."""
