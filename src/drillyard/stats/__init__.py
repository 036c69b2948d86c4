"""Intervals, and the arithmetic of the promotion gate."""
