"""Tests Drillyard on this machine's GPU and times it beside stock TRL. Without a GPU, it rehearses at a tiny size."""

import argparse
import sys
import tempfile
import time
import traceback
from contextlib import redirect_stdout
from pathlib import Path

import torch
import transformers
import trl

from drillyard.engine.models.hardware import release_memory
from gpu import timing
from gpu.checks import CHECKS
from gpu.rig import NotRunError, Rig


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"), help="the file that gets the tables")
    parser.add_argument("--only", default="", help='runs only the checks whose name holds this, or "timing"')
    options, started, failed = parser.parse_args(), time.monotonic(), False
    transformers.logging.disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    machine = f"{torch.cuda.get_device_name()}, at Qwen3-1.7B's size" if on_gpu else "No GPU: a CPU, at a tiny size"
    versions = f"PyTorch {torch.__version__}, transformers {transformers.__version__} and TRL {trl.__version__}"
    with tempfile.TemporaryDirectory() as folder, options.output.open("w") as output:

        def write(*lines: str) -> None:
            for stream in (sys.stdout, output):
                print(*lines, sep="\n", file=stream, flush=True)

        rig = Rig(Path(folder), on_gpu)
        write(f"{machine}, with {versions}.", "", "| Check | Result | Measured |", "|---|---|---|")
        for name, check in {**CHECKS, "timing": timing.table}.items():
            if options.only.lower() not in name.lower():
                continue
            try:
                with redirect_stdout(sys.stderr):
                    found = check(rig)
                write(*([f"| {name} | passed | {found} |"] if isinstance(found, str) else ["", *found]))
            except NotRunError as reason:
                write(f"| {name} | not run | {reason} |")
            except Exception as error:
                traceback.print_exc()
                write(f"| {name} | FAILED | {' '.join(str(error).split())[:200]} |")
                failed = True
            release_memory()
        write("", f"This took {(time.monotonic() - started) / 60:.1f} minutes.")
    return failed


if __name__ == "__main__":
    sys.exit(main())
