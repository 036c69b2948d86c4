"""Compile the pipelines into the package, so that they ship in the wheel."""

from pathlib import Path

from kfp.compiler import Compiler

from drillyard.cluster.spec import PIPELINE, REPRODUCTION
from pipelines.reproduction import reproduction
from pipelines.training import training


def compile_into(folder: Path) -> None:
    for pipeline, file in ((training, PIPELINE), (reproduction, REPRODUCTION)):
        Compiler().compile(pipeline, str(folder / file.name))


if __name__ == "__main__":
    compile_into(PIPELINE.parent)
