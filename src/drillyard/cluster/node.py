"""The command of each TrainJob pod. torchrun finds the other nodes by the PET_* variables that Kubeflow sets."""

import json
import sys

from drillyard.cluster.pod import entered


def main(run_id: str, job: str, image: str, environment: str) -> None:
    with entered(job, image, json.loads(environment)):
        from torch.distributed.run import main as torchrun

        torchrun(["--module", "drillyard.pipeline.worker", run_id])


if __name__ == "__main__":
    main(*sys.argv[1:])
