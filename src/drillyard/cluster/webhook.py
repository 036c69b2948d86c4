"""Telling an optional webhook how a run ended."""

import html
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from typing import Literal

from drillyard.progress import say
from drillyard.store.manifest import Record

PAUSES_SECONDS = (0, 2, 10)
_TIMEOUT_SECONDS = 15
_TEXT_CHARACTERS = 3000


class Event(Record):
    event: Literal["promoted", "refused", "failed"]
    name: str | None
    step: str
    reasons: list[str]
    kubeflow_run_id: str
    run_id: str | None
    model_uri: str | None = None

    @property
    def summary(self) -> str:
        return " ".join([f"{self.model_uri or self.name or 'A run'}: {self.event} at {self.step}.", *self.reasons])


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """A redirected POST would arrive as an empty GET, and count as delivered."""


def notify(event: Event) -> bool:
    """Whether a webhook heard it. Its URL is a credential, so no message names it."""
    if not (url := os.environ.get("DRILLYARD_WEBHOOK_URL", "")):
        return False
    if not url.startswith(("http://", "https://")):
        say("Warning: DRILLYARD_WEBHOOK_URL is no http(s) URL, so nobody was told.")
        return False
    # Chat services show `text`, and take <...> in it for a link or a mention.
    text = html.escape(event.summary[:_TEXT_CHARACTERS], quote=False)
    body = json.dumps(event.model_dump(mode="json") | {"text": text}).encode()
    for pause in PAUSES_SECONDS:
        time.sleep(pause)
        try:
            request = urllib.request.Request(url, body, {"Content-Type": "application/json", "User-Agent": "drillyard"})
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS):
                return True
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = f"status {error.code}" if isinstance(error, urllib.error.HTTPError) else type(error).__name__
    say(f"Warning: the webhook did not take the event ({cause}). Check DRILLYARD_WEBHOOK_URL.")
    return False
