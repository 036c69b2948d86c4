"""Resolving a run and ordering its steps."""
