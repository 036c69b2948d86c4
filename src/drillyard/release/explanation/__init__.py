"""Saying what became of a run, why, and what to do next. Begin in `verdict.py`."""
