"""The server, as a client that is no browser sees it."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from urllib.parse import parse_qs, urlencode, urlsplit

import psutil
import pytest
from crossing import slow
from recorded import record, start

import tensorvitals as vitals
from tensorvitals.dashboard.api import all_routes

SECRET = "step,secret_loss\n1,0.123456\n2,0.2\n3,0.3\n"


def fetch(url, path, method="GET", host=None, **parameters):
    """Send `path` as it stands: no client is to tidy a `..` away."""
    parts = urlsplit(url)
    parameters = {"token": parse_qs(parts.query)["token"][0], **parameters}
    query = urlencode({key: value for key, value in parameters.items() if value is not None})
    connection = http.client.HTTPConnection(parts.hostname, parts.port)
    try:
        connection.request(method, f"{path}?{query}", headers={"Host": host} if host else {})
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")
    finally:
        connection.close()


def table(url):
    status, body = fetch(url, "/api/runs/table")
    assert status == 200
    return {row["name"]: row for row in json.loads(body)}


def make_run(folder, name, steps=5):
    writer = start(folder, name, world_size=1)
    record(writer, range(steps))
    writer.close(last_step=steps - 1)
    return folder / name


@pytest.fixture
def runs(tmp_path):
    make_run(tmp_path / "runs", "good")
    return tmp_path / "runs"


def test_nothing_of_a_run_is_served_without_the_token(serve, runs):
    url = serve(runs).url
    for path in ["/", *(f"/api/{route}" for route in all_routes()), "/static/../api/runs/table"]:
        for token in (None, "", "wrong", "é"):
            status, body = fetch(url, path, token=token, run="good")
            assert status in (403, 404)
            assert "good" not in body
    assert fetch(url, "/")[0] == 200


def test_each_server_has_its_own_token(serve, runs):
    first, second = serve(runs).url, serve(runs).url
    assert fetch(second, "/", token=parse_qs(urlsplit(first).query)["token"][0])[0] == 403


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9", 200),
        ("[::1]:9", 200),
        ("[::1]", 200),
        ("Proxy.test", 200),
        ("other.test", 403),
        ("localhost.other.test", 403),
        ("127.0.0.1:80.other.test", 403),
    ],
)
def test_only_known_host_names_are_answered(serve, runs, host, status):
    assert fetch(serve(runs, hosts=["proxy.test"]).url, "/", host=host)[0] == status


def test_it_only_reads(serve, runs):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in runs.rglob("*")}

    url, before = serve(runs).url, contents()
    for route in all_routes():
        assert fetch(url, f"/api/{route}", "POST", run="good")[0] == 405
        fetch(url, f"/api/{route}", run="good", name="loss")
    assert contents() == before


@pytest.mark.one_in(2)
@pytest.mark.parametrize(
    "value",
    [None, "' or 1=1 --", *(slow(text) for text in ("", "-1", "1e999", "9" * 40, "(", "\0"))],
)
def test_a_wrong_parameter_is_the_requests_error(serve, runs, value):
    keys = "name layer signal step rank from to width slot call mode statistic smooth kind where"
    url = serve(runs).url
    for route in all_routes():
        for key in keys.split():
            usual = {"name": "loss", "layer": "stem", "step": 1}
            status, body = fetch(url, f"/api/{route}", run="good", **usual | {key: value})
            assert status < 500, (route, key, body)


def test_no_path_leads_out_of_the_folder(serve, runs):
    outside = make_run(runs.parent, "outside")
    url = serve(runs).url
    for name in ("../outside", str(outside), "good/../../outside", "..", "."):
        assert fetch(url, "/api/overview/report", run=name)[0] == 404
    for path in ("/static/../app.py", "/static/%2e%2e/app.py", f"/static/{outside}/manifest.json"):
        assert fetch(url, path)[0] == 404


def test_no_link_leads_out_of_the_folder(serve, runs):
    outside = make_run(runs.parent, "outside")
    (runs.parent / "logs").mkdir()
    (log := runs.parent / "logs" / "metrics.csv").write_text(SECRET)
    (runs / "run-link").symlink_to(outside)
    (runs / "folder-link").symlink_to(log.parent)
    (runs / "file-link.csv").symlink_to(log)
    (runs / "inner").mkdir()
    (runs / "inner" / "metrics.csv").symlink_to(log)
    (make_run(runs, "rank-link") / "rank-1").symlink_to(outside / "rank-0")
    (manifest := make_run(runs, "manifest-link") / "manifest.json").unlink()
    manifest.symlink_to(outside / "manifest.json")
    (runs / "latest").symlink_to(runs / "good")

    url = serve(runs).url
    rows = table(url)
    assert {name for name, row in rows.items() if not row["problem"]} == {"good", "latest"}
    assert len(rows) == 8
    for name in rows.keys() - {"good", "latest"}:
        status, body = fetch(url, "/api/overview/report", run=name)
        assert (status, "is not served" in body) == (422, True)


def test_what_is_beyond_a_link_that_leads_out_is_not_named(serve, runs):
    (private := runs.parent / "home" / "private-project").mkdir(parents=True)
    (private / "metrics.csv").write_text(SECRET)
    (runs / "link").symlink_to(private.parent)
    url = serve(runs).url
    assert "is not served" in table(url)["link"]["problem"]
    for route in ("names", "table"):
        assert "private-project" not in fetch(url, f"/api/runs/{route}")[1]


def test_what_is_remembered_of_a_run_is_refused_once_it_links_out(serve, runs):
    url, asked = serve(runs).url, {"run": "good", "a": "good", "b": "good", "name": "loss"}
    remembered = ("metrics/names", "metrics/series", "media/names", "tensors/list", "compare/diff")
    assert {fetch(url, f"/api/{route}", **asked)[0] for route in remembered} == {200}
    (runs / "good" / "rank-1").symlink_to(make_run(runs.parent, "outside") / "rank-0")
    assert {fetch(url, f"/api/{route}", **asked)[0] for route in remembered} == {422}


def test_a_link_made_after_a_log_was_read_is_refused_too(serve, runs):
    (runs / "log").mkdir()
    (log := runs / "log" / "metrics.csv").write_text("step,loss\n1,3\n2,2\n")
    (outside := runs.parent / "outside.csv").write_text(SECRET)
    url = serve(runs).url
    assert table(url)["log"]["loss"] == 2
    log.unlink()
    log.symlink_to(outside)
    assert fetch(url, "/api/overview/report", run="log")[0] == 422


def test_a_damaged_run_leaves_the_others_listed(serve, runs):
    for path in make_run(runs, "garbled").rglob("*.*"):
        path.write_bytes(b"\xff" * 64)
    (make_run(runs, "newer") / "manifest.json").write_text('{"format_version": 99}')
    rows = table(serve(runs).url)
    assert (rows["good"]["loss"], rows["good"]["damaged"]) == (0.2, 0)
    assert rows["garbled"]["damaged"] > 0
    assert "format 99" in rows["newer"]["problem"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_an_odd_name_or_a_link_in_a_circle_hides_no_run(serve, runs):
    (runs / "loop").symlink_to("loop")
    (runs / os.fsdecode(b"caf\xe9.csv")).write_text("step,loss\n1,3\n2,2\n3,1\n")
    url = serve(runs).url
    (name,) = table(url).keys() - {"good"}
    assert "loss" in json.loads(fetch(url, "/api/metrics/names", run=name)[1])["names"]


def test_the_table_follows_a_live_run(serve, runs):
    url, writer = serve(runs).url, start(runs, "live", world_size=1)
    for steps in (range(3), range(3, 8)):
        record(writer, steps)
        writer.flush()
        assert (table(url)["live"]["state"], table(url)["live"]["last_step"]) == (
            "running",
            steps[-1],
        )
    writer.close(last_step=7)
    assert table(url)["live"]["state"] == "finished"


def test_a_proxy_may_keep_the_base_path_or_take_it_off(serve, runs):
    url = serve(runs, base_path="proxy/7/").url
    assert urlsplit(url).path == "/proxy/7/"
    for base in ("/proxy/7", ""):
        for path in ("/", "/api/runs/names", "/static/app.js"):
            assert fetch(url, base + path)[0] == 200


def test_the_command_listens_on_loopback_without_torch_and_ends_at_ctrl_c(runs):
    command = [sys.executable, "-m", "tensorvitals", "ui", runs, "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            printed = "".join(process.stdout.readline() for _ in range(3))
            url = re.search(r"http\S+", printed)[0]
            assert fetch(url, "/api/overview/report", run="good")[0] == 200
            server = psutil.Process(process.pid)
            sockets = getattr(server, "net_connections", None) or server.connections  # psutil 5
            assert {one.laddr.ip for one in sockets()} == {"127.0.0.1"}
            assert not any("libtorch" in part.path for part in server.memory_maps())
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate() == ("", "")
    assert process.returncode == 0
    assert f"ssh -L {urlsplit(url).port}:127.0.0.1:{urlsplit(url).port} " in printed


def test_a_wrong_call_says_why(runs):
    with pytest.raises(vitals.Error, match="does not exist"):
        vitals.ui(runs / "absent")
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(vitals.Error, match="in use"),
    ):
        vitals.ui(runs, port=taken.getsockname()[1])
