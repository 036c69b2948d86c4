"""Writing a run's episodes to MLflow as traces.

They go straight to the connection's own store. MLflow's tracer would send them wherever the user's
process points it.
"""

import json
import os
import time
from collections.abc import Sequence
from math import ceil
from typing import Any

from drillyard.storage.keys import code_digest
from drillyard.storage.records.manifest import digest_of
from drillyard.storage.records.transcripts import Transcript
from drillyard.storage.registry.connection import Connection
from drillyard.storage.registry.spans import EPISODE_TAG, TracedEpisode

# isort: split
from mlflow.entities import AssessmentSource, Feedback, Span, TraceInfo, TraceLocation, TraceState
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

#: Each costs a transaction, or a request.
MAX_TRACES = 100
#: What a slow server has not taken by then is left out.
MAX_SECONDS = 30.0
#: On the run, once all of its traces are whole. It digests what they hold.
_DONE_TAG = "drillyard.traces"
_SPANS_PER_CALL = 200
_FIRST_WITH_ASSESSMENTS = (3, 2)
_FIRST_WITH_LINKS = (3, 4)


def chosen_for_traces(episodes: Sequence[Transcript]) -> list[Transcript]:
    """As many as a run may have, the failed ones first."""
    share = min(1.0, max(0.0, float(os.environ.get("MLFLOW_TRACE_SAMPLING_RATIO") or 1)))
    count = ceil(share * min(len(episodes), MAX_TRACES))
    return sorted(episodes, key=lambda episode: not episode.failed)[:count]


def log_traces(
    connection: Connection, run_id: str, episodes: Sequence[Transcript], model_id: str | None
) -> None:
    """Logs each episode that the run has no trace of yet. It waits out no outage.

    A run that has reused an earlier one's episodes is linked to that one's traces.
    """
    deadline = time.monotonic() + MAX_SECONDS
    now = int(time.time() * 1000)
    # MLflow lists the newest first.
    traces = [TracedEpisode(run_id, episode, now - index) for index, episode in enumerate(episodes)]
    run = connection.client.get_run(run_id)
    done = digest_of([repr(episodes), model_id, code_digest(__name__)])[:24]
    if run.data.tags.get(_DONE_TAG) == done:
        return
    writer = _Writer(connection, run, model_id)
    if writer.link_to_earlier(done, len(traces)):
        traces = []
    for count, trace in enumerate(traces):
        if time.monotonic() > deadline:
            writer.flush()
            raise TimeoutError(
                f"it took {count} of {len(traces)} in {MAX_SECONDS:.0f} s, and the rest are left "
                "out."
            )
        writer.add(trace)
    writer.flush()
    connection.client.set_tag(run_id, _DONE_TAG, done)


class _Writer:
    """Writes one run's traces. MLflow takes spans in batches, but assessments trace by trace."""

    def __init__(self, connection: Connection, run: Any, model_id: str | None) -> None:
        self._uri = connection.uri
        self._client = connection.client
        self._store = connection.client._tracking_client.store
        self._experiment = run.info.experiment_id
        self._run_id = run.info.run_id
        self._links = {"mlflow.sourceRun": self._run_id}
        if model_id:
            self._links["mlflow.modelId"] = model_id
        release = connection.server_release()
        self._assesses = release is None or release >= _FIRST_WITH_ASSESSMENTS
        self._can_link = release is None or release >= _FIRST_WITH_LINKS
        self._begun = {info.tags.get(EPISODE_TAG): info for info in self._traces_of(self._run_id)}
        self._waiting: list[tuple[Any, list[dict[str, Any]]]] = []

    def link_to_earlier(self, done: str, count: int) -> bool:
        """Links the run to the same traces of an earlier one, if that still has them all."""
        if not self._can_link:
            return False
        alike = f"tags.`{_DONE_TAG}` = '{done}'"
        for earlier in self._client.search_runs([self._experiment], alike, max_results=1):
            found = self._traces_of(earlier.info.run_id)
            ids = {info.trace_id for info in found if EPISODE_TAG in info.tags}
            has_others = any(info.trace_id not in ids for info in self._begun.values())
            if len(ids) == count and not has_others:
                self._client.link_traces_to_run(sorted(ids), self._run_id)
                return True
        return False

    def add(self, trace: TracedEpisode) -> None:
        """Begins a trace, and queues its spans, which an interrupted attempt may have left out."""
        info = self._begun.get(trace.key)
        if info:
            trace = TracedEpisode(trace.run_id, trace.episode, info.request_time)
        else:
            info = self._store.start_trace(self._info(trace))
        self._waiting.append((info, trace.spans(info.trace_id)))
        if not self._assesses or sum(len(spans) for _, spans in self._waiting) >= _SPANS_PER_CALL:
            self.flush()

    def flush(self) -> None:
        waiting = self._waiting
        self._waiting = []
        batch = [Span.from_dict(span) for _, spans in waiting for span in spans]
        try:
            self._store.log_spans(self._experiment, batch)
        except NotImplementedError:
            # Before 3.4, a trace's spans are a file among the experiment's artifacts.
            for info, spans in waiting:
                files = get_artifact_repository(
                    info.tags["mlflow.artifactLocation"], tracking_uri=self._uri
                )
                files.upload_trace_data(json.dumps({"spans": spans}))

    def _traces_of(self, run_id: str) -> list[Any]:
        """Those that are linked to the run count too."""
        of_the_run = f"request_metadata.`mlflow.sourceRun` = '{run_id}'"
        found, _ = self._store.search_traces([self._experiment], of_the_run, 2 * MAX_TRACES)
        return found

    def _info(self, trace: TracedEpisode) -> Any:
        prompt, answer = trace.previews
        tags = trace.tags
        metadata = self._links
        assessments = []
        if self._assesses:
            source = AssessmentSource("CODE", "drillyard")
            assessments = [
                Feedback(name, value, source=source, rationale=why, trace_id=f"tr-{trace.key}")
                for name, (value, why) in trace.assessments.items()
            ]
        else:
            tags |= {name: json.dumps(value) for name, (value, _) in trace.assessments.items()}
            metadata = metadata | {"mlflow.traceInputs": prompt, "mlflow.traceOutputs": answer}
        return TraceInfo(
            trace_id=f"tr-{trace.key}",
            trace_location=TraceLocation.from_experiment_id(self._experiment),
            request_time=trace.time,
            execution_duration=0,
            state=TraceState(trace.state),
            request_preview=prompt,
            response_preview=answer,
            trace_metadata=metadata,
            tags=tags,
            assessments=assessments,
        )
