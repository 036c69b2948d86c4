"""The commands that verify where a model came from."""

import typer

commands = typer.Typer()
