import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_the_gpu_check_passes_at_a_tiny_size_with_the_trainers_libraries_alone(tmp_path):
    absent = dict.fromkeys(
        ["mlflow", "boto3", "kfp", "kubernetes", "matplotlib", "openai", "ruamel", "cryptography", "fastapi"]
    )
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update({absent})\n")
    done = subprocess.run(
        ["make", "gpu-check", f"ARGS=--output {tmp_path / 'table.md'}"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    table = (tmp_path / "table.md").read_text()
    assert (table.count("| passed |"), table.count(" times |")) == (21, 6)
