"""The files that make a Hugging Face folder an MLflow model."""

import platform
import shutil
from importlib.metadata import version
from pathlib import Path

import yaml
from mlflow import pyfunc
from mlflow.models import Model

MODEL_FOLDER = "model"
# The name carries a version, since MLflow imports the loaders of all models in a process into one namespace.
_LOADER = "drillyard_chat_v1"
_REQUIREMENTS = ("mlflow", "torch", "transformers", "llguidance")


def write_wrapper(folder: Path, run_id: str) -> None:
    (folder / "code").mkdir()
    shutil.copyfile(Path(__file__).with_name("serving.py"), folder / "code" / f"{_LOADER}.py")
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
    pyfunc.add_to_model(
        model, _LOADER, data=MODEL_FOLDER, code="code", conda_env="conda.yaml", python_env="python_env.yaml"
    )
    model.save(folder / "MLmodel")
