"""The commands that send runs to Kubeflow."""

import typer

commands = typer.Typer()
