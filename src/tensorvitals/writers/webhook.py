"""Posts findings to a URL, as the JSON that Slack's incoming webhooks take.

The URL is a secret, so no message here quotes it, or an error that might.
"""

from __future__ import annotations

import email.utils
import html
import json
import re
import threading
import urllib.parse
import urllib.request
from datetime import datetime, timezone
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorvitals.core.errors import UsageError
from tensorvitals.core.findings import Finding
from tensorvitals.core.secrets.redact import remember_secrets
from tensorvitals.core.validation import whole_number
from tensorvitals.writers.base import RunInfo, Writer
from tensorvitals.writers.common import FailureReporter, check_seconds, check_severity, reaches

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tensorvitals.writers.base import WriterOptions

FIRST_PAUSE_SECONDS = 0.5  # doubled after each attempt
TRY_SECONDS = 10.0
_MAX_CHARACTERS = 3000


class _Failure(NamedTuple):
    """Why one attempt to post a message failed."""

    reason: str
    is_retryable: bool
    pause: float = 0.0  # seconds, from the Retry-After header


class Webhook(Writer):
    """Posts findings to a URL as `{"text": ...}`, which Slack's incoming webhooks accept.

    A message that cannot be delivered causes a warning, and the next is still sent. Proxy variables
    are obeyed, and redirects are not followed.

    Args:
        url: An `http` or `https` URL. It is treated as a secret, and appears in no warning or
            error.
        severity: The lowest severity to post: "note", "warning" or "error".
        on_end: Also post how the run ended.
        retries: How often to retry after a 429, a 5xx or no answer. Pauses double from 0.5 s, or
            follow `Retry-After`.
        timeout: Seconds for one message, including its retries. One attempt gets at most 10.
        **options: The options of `Writer`.

    Raises:
        vitals.Error: An argument is invalid.

    Example:
        ```python
        vitals.writers.Webhook(os.environ["SLACK_WEBHOOK_URL"], on_end=True)
        ```
    """

    def __init__(
        self,
        url: str,
        *,
        severity: str = "warning",
        on_end: bool = False,
        retries: int = 3,
        timeout: float = 20.0,
        **options: Unpack[WriterOptions],
    ) -> None:
        super().__init__(**options)
        if not _is_web_address(url):
            raise UsageError(
                "Webhook takes an http:// or https:// URL with a host, in ASCII, without spaces "
                "and without a user or password."
            )
        remember_secrets(url, "secret")
        self._url = url
        self.on_end = on_end
        self.severity = check_severity("severity", severity)
        self.retries = whole_number("retries", retries, least=0)
        self.timeout = check_seconds("timeout", timeout)

    def takes(self, name: str) -> bool:
        return False

    def open(self, run: RunInfo) -> None:
        self._run_name = run.name
        self._failures = FailureReporter(self)
        self._has_not_raised = True

    def write_finding(self, finding: Finding) -> None:
        if reaches(finding, self.severity):
            self._send(f"{self._run_name}: {finding.severity}: {finding}")

    def close(self, state: str) -> None:
        # After this writer has raised, `state` is "failed" however the run ended.
        if self.on_end and self._has_not_raised:
            self._send(
                f"{self._run_name}: the run {'was' if state == 'interrupted' else 'has'} {state}."
            )
        self._failures.warn_of_total()

    def _send(self, text: str) -> None:
        text = text if len(text) <= _MAX_CHARACTERS else f"{text[:_MAX_CHARACTERS]}…"
        # Slack interprets &, < and >, as in <!channel>, and wants nothing else escaped.
        body = json.dumps({"text": html.escape(text, quote=False)}).encode()
        if (failure := self._deliver(body)) is not None:
            self._has_not_raised = self.on_error != "raise"
            self._failures.report(f"a message was not delivered: {failure.reason}")

    def _deliver(self, body: bytes) -> _Failure | None:
        deadline = monotonic() + self.timeout
        backoff = FIRST_PAUSE_SECONDS
        for tries_left in range(self.retries, -1, -1):
            seconds = min(max(deadline - monotonic(), 0.001), TRY_SECONDS)
            if (failure := _post_within(seconds, self._url, body)) is None:
                return None
            pause = max(backoff, failure.pause)
            if not (failure.is_retryable and tries_left and monotonic() + pause < deadline):
                break
            sleep(pause)
            backoff *= 2
        return failure


def _post_within(seconds: float, url: str, body: bytes) -> _Failure | None:
    """Post on a thread, since a socket timeout bounds neither DNS nor a slow response."""
    outcome: list[_Failure | None] = []
    thread = threading.Thread(
        target=lambda: outcome.append(_post(seconds, url, body)),
        name="tensorvitals-webhook",
        daemon=True,
    )
    try:
        thread.start()
    except RuntimeError:  # some Pythons start no thread at exit
        return _post(seconds, url, body)
    thread.join(seconds)
    return outcome[0] if outcome else _Failure("no answer in time", is_retryable=True)


def _post(seconds: float, url: str, body: bytes) -> _Failure | None:
    # Without the default handlers, the opener follows no redirect and supports only HTTP(S).
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    headers = {"Content-Type": "application/json", "User-Agent": "tensorvitals"}
    try:
        opener.add_handler(urllib.request.HTTPSHandler())
        with opener.open(urllib.request.Request(url, body, headers), timeout=seconds) as response:
            status = response.status
            retry_after = response.headers.get("Retry-After", "")
    except Exception as error:
        cause = reason if isinstance(reason := getattr(error, "reason", None), OSError) else error
        is_late = isinstance(cause, TimeoutError)
        return _Failure("no answer in time" if is_late else type(cause).__name__, is_retryable=True)
    if 200 <= status < 300:
        return None
    return _Failure(f"HTTP status {status}", status == 429 or status >= 500, _seconds(retry_after))


def _seconds(retry_after: str) -> float:
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", retry_after.strip()):
        return float(retry_after)
    try:
        date = email.utils.parsedate_to_datetime(retry_after)
        return (date - datetime.now(timezone.utc)).total_seconds()
    except (TypeError, ValueError, OverflowError):
        return 0.0


def _is_web_address(url: Any) -> bool:
    if not (isinstance(url, str) and re.fullmatch(r"[!-~]+", url)):
        return False
    try:
        parts = urllib.parse.urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        return False
    return parts.scheme in ("http", "https") and has_host
