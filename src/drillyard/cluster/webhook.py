"""Telling an optional webhook how a run ended, and of each move of a champion or its traffic."""

import html
import os
import time
from typing import Literal

import requests

from drillyard.core.progress import say
from drillyard.storage.records.base import Record
from drillyard.storage.records.explanation import Explanation

PAUSES_SECONDS = (0, 2, 10)
_TIMEOUT_SECONDS = 15
_TEXT_CHARACTERS = 3000

EventKind = Literal[
    "promoted",
    "awaiting_approval",
    "refused",
    "nothing_new",
    "failed",
    "canceled",
    "timed_out",
    "rolled_back",
    "deployed",
    "not_deployed",
]


class Event(Record):
    """The body of a webhook's request."""

    event: EventKind
    name: str | None
    step: str
    reasons: list[str]
    kubeflow_run_id: str | None = None
    run_id: str | None = None
    model_uri: str | None = None
    #: Where the gate has decided, or the run was refused.
    verdict: Explanation | None = None

    @property
    def summary(self) -> str:
        subject = self.model_uri or self.name or "A run"
        if self.verdict:
            return f"{self.verdict} ({subject})"
        return " ".join([f"{subject}: {self.event} at {self.step}.", *self.reasons])


def notify_move(
    kind: EventKind,
    step: str,
    model_uri: str,
    reasons: list[str],
    verdict: Explanation | None = None,
) -> None:
    """Tells of a move that no run has made."""
    name = model_uri.split("/")[1]
    notify(
        Event(
            event=kind, name=name, step=step, reasons=reasons, model_uri=model_uri, verdict=verdict
        )
    )


def notify(event: Event) -> bool:
    """Posts an event, and returns whether it was heard. No message names the URL, a credential."""
    url = os.environ.get("DRILLYARD_WEBHOOK_URL")
    if not url:
        return False
    if not url.startswith(("http://", "https://")):
        say("Warning: DRILLYARD_WEBHOOK_URL is no http(s) URL, so nobody was told.")
        return False
    # Chat services show `text`, and take <...> in it for a link or a mention.
    text = html.escape(event.summary[:_TEXT_CHARACTERS], quote=False)
    body = event.model_dump(mode="json") | {"text": text}
    for pause in PAUSES_SECONDS:
        time.sleep(pause)
        try:
            # A redirected POST would arrive as an empty GET, and count as delivered.
            reply = requests.post(url, json=body, timeout=_TIMEOUT_SECONDS, allow_redirects=False)
        except (requests.RequestException, ValueError) as error:
            cause = type(error).__name__
        else:
            if reply.status_code < 300:
                return True
            cause = f"status {reply.status_code}"
    say(f"Warning: the webhook did not take the event ({cause}). Check DRILLYARD_WEBHOOK_URL.")
    return False
