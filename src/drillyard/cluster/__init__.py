"""Runs on Kubeflow: sending them, scheduling them, and what each task does in its pod."""
