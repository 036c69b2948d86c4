"""What a run's pods call: Kubeflow's components, and the Job of the runner `kubernetes`.

Libraries read their variables on import, so the steps are imported only inside the pod.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from drillyard.cluster.pod import GPU_JOB_VARIABLE, Pod, PodArguments, entered, trim_cache
from drillyard.core.errors import DrillyardError
from drillyard.core.progress import say
from drillyard.core.startup import importing
from drillyard.storage.records.steps import Step

if TYPE_CHECKING:
    from drillyard.cluster.job import PipelineJob
    from drillyard.cluster.stops import Stop
    from drillyard.cluster.train_job import TrainJob
    from drillyard.pipeline.run import Run


class Executor:
    """The work of one of a run's pods. `result`, `metrics` and `report` are Kubeflow's outputs."""

    def __init__(self, job: str, image: str, environment: dict[str, Any], options: str) -> None:
        self._arguments = PodArguments(job, image, environment)
        #: JSON, as `launch.run_arguments` writes it.
        self._options = options

    def begin(
        self, recipe: str, files: str, accelerated: bool, draw_seed: bool, result: Any, metrics: Any
    ) -> bool:
        """Fixes the run's plan, draws its scenarios, and returns whether the run goes on."""
        with self._job() as job:
            open_run = partial(job.begin, recipe, files, accelerated, draw_seed)
            records = job.run_steps(open_run, Step.SCENARIOS, Step.SCENARIOS)
            job.fill_outputs(records, result, metrics)
            return job.next_step is not None

    def execute(self, name: str, result: Any, metrics: Any) -> None:
        """Executes one later step. With `one_pod`, the train step takes all that follow along."""
        step = Step(name)
        with self._job() as job:
            pods = job.options.pods
            last = Step.PROMOTE if step is Step.TRAIN and pods.one_pod else step
            nodes = pods.nodes if step is Step.TRAIN else 1

            def open_run() -> "Run":
                run = job.resume()
                if nodes > 1:  # The step then finds the result that the nodes have stored.
                    self._train_job(job, run.id).run()
                return run

            with job.metered(nodes * pods.accelerators_of(step)):
                records = job.run_steps(open_run, step, last)
            job.fill_outputs(records, result, metrics)
            # Kubeflow's Retry button does not start a `finish` again that has succeeded.
            if not job.next_step and job.state.ended_by == job.runner_id:
                _end(job)

    def finish(self, report: Any) -> None:
        """Ends the run, however its other pods ended."""
        with self._job() as job:
            from drillyard.cluster.stops import own_stop

            try:
                Path(report.path).write_bytes(_end(job, own_stop()))
            finally:
                state = job.state
                if job.options.pods.nodes > 1 and state.run_id and state.step is Step.TRAIN:
                    self._train_job(job, state.run_id).stop()

    def run_all(self, recipe: str, files: str, draw_seed: bool) -> None:
        """Does a whole run from this pod. One that replaces a lost pod goes on where that was."""
        with self._job() as job:
            from drillyard.cluster.stops import StoppedError

            accelerators = job.options.pods.accelerator_count
            open_run = partial(job.begin, recipe, files, accelerators > 0, draw_seed)
            try:
                if GPU_JOB_VARIABLE in os.environ:
                    _go_on(job, open_run, Step.CHECK)
                    _hand_over(job)
                else:
                    with job.metered(accelerators):
                        _go_on(job, open_run, Step.PROMOTE)
            except Exception as error:
                with suppress(DrillyardError):
                    _end(job, error.stop if isinstance(error, StoppedError) else None)
                raise
            except (KeyboardInterrupt, SystemExit):
                _end_if_stopped(job)
                raise
            _end(job)

    def run_model_steps(self) -> None:
        """Does the steps that a run's first Job has left. That one ends the run."""
        with self._job() as job, job.metered(job.options.pods.accelerator_count):
            _go_on(job, job.resume, Step.PROMOTE)

    @contextmanager
    def _job(self) -> Iterator["PipelineJob"]:
        with in_pod(self._arguments) as pod:
            with importing():
                from drillyard.cluster.job import PipelineJob

            job = PipelineJob(self._arguments.job, pod, self._options)
            job.workspace.import_mlflow()
            yield job

    def _train_job(self, job: "PipelineJob", run_id: str) -> "TrainJob":
        from drillyard.cluster.kube import Kube
        from drillyard.cluster.train_job import TrainJob

        return TrainJob(Kube(), job.options.pods, run_id, self._arguments)


@contextmanager
def in_pod(arguments: PodArguments) -> Iterator[Pod]:
    """Enters the pod, and turns a failure into a message and an exit code."""
    with entered(arguments.job, arguments.image, arguments.environment) as pod:
        from drillyard.envs.time_limit import leave_if_stuck

        try:
            yield pod
        except DrillyardError as error:
            if os.environ.get("DRILLYARD_DEBUG"):
                raise
            print(pod.scrub(str(error)), file=sys.stderr)
            leave_if_stuck(error.exit_code)
            sys.exit(error.exit_code)


def _go_on(job: "PipelineJob", open_run: Callable[[], "Run"], last: Step) -> None:
    """Executes what is left of the steps up to `last`."""
    job.load()
    if job.next_step and job.next_step in last.and_earlier():
        job.run_steps(open_run, job.next_step, last)


def _hand_over(job: "PipelineJob") -> None:
    """Has a Job with accelerators do the steps that are left, if any are."""
    from drillyard.cluster.gpu_job import HANDED_OVER, GpuJob
    from drillyard.cluster.stops import StoppedError

    if not job.next_step:
        return
    gpu_job = GpuJob()
    try:
        if not gpu_job.exists():  # A pod that replaces a lost one finds it there.
            job.reopen()
            gpu_job.create()
        say(HANDED_OVER)
        stop = gpu_job.wait()
    except DrillyardError as error:
        gpu_job.stop()
        job.reopen(job.pod.scrub(str(error)))
        raise
    if stop:
        raise StoppedError(stop)


def _end_if_stopped(job: "PipelineJob") -> None:
    """Ends the run of a pod that was told to stop, unless another pod will take its place."""
    from drillyard.cluster.gpu_job import GpuJob
    from drillyard.cluster.stops import own_stop

    stop = own_stop()
    if stop:
        if GPU_JOB_VARIABLE in os.environ:
            GpuJob().stop()
        with suppress(DrillyardError):
            _end(job, stop)


def _end(job: "PipelineJob", stop: "Stop | None" = None) -> bytes:
    """Ends the run and has its new champion deployed. Returns its report."""
    from drillyard.cluster.ending import end

    report = end(job, stop)
    trim_cache()
    pods = job.options.pods
    if pods.deploy and job.state.outcome == "promoted" and job.state.model_uri:
        from drillyard.cluster.deploy import deploy_later

        deploy_later(pods, job.state.model_uri)
    return report
