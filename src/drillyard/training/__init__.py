"""Warm start, GRPO through TRL, and checkpoints."""
