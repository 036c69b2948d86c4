"""Running the example notebook in a real Jupyter kernel."""

import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples/notebook/router.ipynb"


def run_notebook(folder, parameters="", **environment):
    """The notebook with its outputs. `parameters` is code that runs after the cell with that tag."""
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    [tagged] = [cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", ())]
    tagged.source += f"\n{parameters}"
    return NotebookClient(notebook, timeout=3600).execute(cwd=str(folder), env=os.environ | environment)
