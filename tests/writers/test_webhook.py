import copy
import json
import math
import pickle
import socket
import threading
import traceback
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import tensorvitals as vitals
from tensorvitals.core.findings import Finding
from tensorvitals.core.utils.console import VitalsWarning
from tensorvitals.writers import RunInfo, Webhook, webhook

SECRET = "T0-B0-hush"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers["Content-Type"], body))
        status, headers = self.server.answers.pop(0) if self.server.answers else (200, {})
        if status == "trickle":
            while not self.server.ended.wait(0.02):
                self.wfile.write(b"H")
        elif status != "hang up":
            self.send_response(status, self.path)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

    do_GET = do_POST

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.answers, server.pauses = [], [], []
        server.ended = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/{SECRET}"
        server.texts = lambda: [json.loads(body)["text"] for _, _, body in server.requests]
        monkeypatch.setattr(webhook, "sleep", server.pauses.append)
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.ended.set()
        server.shutdown()
        thread.join()
    [left.join() for left in threading.enumerate() if left.name == "tensorvitals-webhook"]


def send(writer, *messages, severity="error"):
    writer.open(RunInfo("run", None, {}, 0, 1, 0, 0, False))
    for message in messages:
        finding = Finding(kind="a", severity=severity, step=0, where="", message=message, advice="")
        writer.write_finding(finding)
    writer.close("finished")


def test_an_alarm_and_on_request_the_end_are_posted_as_slack_takes_them(server):
    writer = pickle.loads(pickle.dumps(copy.deepcopy(Webhook(server.url, on_end=True))))
    with pytest.raises(KeyboardInterrupt), vitals.start(name="gpt", writers=writer) as run:  # noqa: PT012
        run.log(loss=math.nan)
        raise KeyboardInterrupt
    assert {request[:2] for request in server.requests} == {(f"/{SECRET}", "application/json")}
    alarm, end = server.texts()
    assert alarm.startswith(f"gpt: error: {run.findings[0].message.splitlines()[0]}")
    assert end == "gpt: the run was interrupted."


def test_notes_are_posted_only_on_request_and_slacks_controls_are_escaped(server):
    send(Webhook(server.url), "quiet", severity="note")
    send(Webhook(server.url, severity="note"), '<!channel> & "é"', "x" * 9999, severity="note")
    escaped, long = server.texts()
    assert escaped == 'run: note: &lt;!channel&gt; &amp; "é"'
    assert len(long) == 3001


def test_passing_trouble_is_tried_again_with_growing_pauses(server):
    past = {"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}
    server.answers = [(503, past), ("hang up", {}), (429, {"Retry-After": "7"})]
    send(Webhook(server.url), "one")
    assert (len(server.requests), server.pauses) == (4, [0.5, 1, 7])


@pytest.mark.parametrize(
    "answers",
    [
        [(500, {})] * 4,
        [(404, {})],
        [(429, {"Retry-After": "3600"})],
        [(302, {"Location": "/elsewhere"})],
        [(307, {"Location": "/elsewhere"})],
    ],
)
def test_a_message_is_given_up_and_the_next_still_goes_out(server, answers):
    server.answers = list(answers)
    with pytest.warns(VitalsWarning, match=f"HTTP status {answers[0][0]}") as caught:
        send(Webhook(server.url), "one", "two")
    assert server.texts() == [*["run: error: one"] * len(answers), "run: error: two"]
    assert [SECRET in str(warning.message) for warning in caught] == [False]


def test_the_time_limit_holds_against_an_answer_that_trickles(server):
    server.answers = [("trickle", {})]
    with pytest.warns(VitalsWarning, match="no answer in time"):
        send(Webhook(server.url, timeout=0.3), "one")


def test_the_url_is_in_no_error_and_no_repr(server):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        writer = Webhook(f"http://127.0.0.1:{deaf.getsockname()[1]}/{SECRET}", on_error="raise")
        run = vitals.start(writers=writer)
        run.log(loss=math.nan)
        with pytest.raises(vitals.WriterError, match="ConnectionRefusedError") as caught:
            run.close()
    assert "hush" not in "".join([*traceback.format_exception(caught.value), repr(writer)])


@pytest.mark.parametrize(
    "url",
    [
        "file:///hush",
        "127.0.0.1/hush",
        "http:///hush",
        "http://127.0.0.1:hush/",
        "http://[hush/",
        "http://127.0.0.1/hush\n",
        "http://me:hush@127.0.0.1/",
        None,
    ],
)
def test_a_wrong_url_is_refused_without_being_quoted(url):
    with pytest.raises(vitals.Error, match="https") as caught:
        Webhook(url)
    assert "hush" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("options", [{"retries": -1}, {"timeout": math.inf}, {"severity": "bad"}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(vitals.Error, match=next(iter(options))):
        Webhook("http://127.0.0.1/", **options)
