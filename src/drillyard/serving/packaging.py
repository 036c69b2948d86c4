"""The files that make a Hugging Face folder an MLflow model."""

import hashlib
import platform
from importlib.metadata import version
from pathlib import Path

import yaml
from mlflow import pyfunc
from mlflow.models import Model

from drillyard.records.merge import MODEL

_REQUIREMENTS = ("mlflow", "torch", "transformers", "llguidance", "jinja2")


def write_wrapper(folder: Path, run_id: str) -> None:
    loader = _copy_server(folder / "code")
    # A local build tag such as +cpu is not on the package index.
    pins = [f"{name}=={version(name).partition('+')[0]}" for name in _REQUIREMENTS]
    (folder / "requirements.txt").write_text("\n".join(pins) + "\n")
    python = {
        "python": platform.python_version(),
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    (folder / "python_env.yaml").write_text(yaml.safe_dump(python))
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python['python']}", "pip", {"pip": pins}]}
    (folder / "conda.yaml").write_text(yaml.safe_dump(conda))
    model = Model(run_id=run_id, metadata={"task": "llm/v1/chat"})
    pyfunc.add_to_model(model, loader, data=MODEL, code="code", conda_env="conda.yaml", python_env="python_env.yaml")
    model.save(folder / "MLmodel")


def _copy_server(folder: Path) -> str:
    """Copies the server's code, and returns the name of the module that loads the model."""
    root = Path(__file__).parent.parent
    paths = [root / "serving" / "server.py", *sorted((root / "rendering").glob("*.py"))]
    files = {path.relative_to(root): path.read_bytes() for path in paths}
    files |= {Path("__init__.py"): b"", Path("serving/__init__.py"): b""}
    # MLflow imports the code of all models in a process into one namespace, so other code needs another name.
    package = f"drillyard_chat_{hashlib.sha256(b''.join(files.values())).hexdigest()[:12]}"
    for name, content in files.items():
        (folder / package / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / package / name).write_bytes(content)
    return f"{package}.serving.server"
