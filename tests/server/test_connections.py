"""Clients that stall or leave, and signals. Each needs a real server and real sockets."""

import json
import select
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack

import psutil
import pytest

from omni_core import SetupError
from omni_server.transport.server import bind
from support.helpers import OMNI, wait_until
from support.serving import Server, status_on

pytestmark = [pytest.mark.xdist_group("connections"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]
INLINE = ["--platform", "cpu", "--distributed-executor-backend", "inline"]
SMALL = {"prompt": "a", "max_tokens": 1}
JSON_HEADERS = b"Host: a\r\nContent-Type: application/json\r\nContent-Length: 99\r\n"
LARGE = SMALL | {"user": "x" * 600_000}


@pytest.fixture(scope="module")
def server(llama):
    command = [OMNI, "serve", llama, "--port", 0, *INLINE, "--max-total-body-size", "1MB", "--body-timeout", 5]
    with Server({}, command=command) as server:
        yield server
        assert "Traceback" not in server.log()


def test_a_stream_that_the_client_leaves_is_a_499_with_its_tokens(server, llama):
    def counts():
        requests = [server.count("requests", route="/v1/completions", status=status) for status in (200, 499)]
        return requests + [server.count("tokens", model=llama.name, kind=kind) for kind in ("prompt", "completion")]

    before = counts()
    fields = {"prompt": [5, 6, 7], "n": 16, "max_tokens": 250, "ignore_eos": True, "stream": True, "logprobs": 0}
    body = json.dumps(fields).encode()
    with server.begin_post("/v1/completions", len(body), body) as connection:
        received = b""
        while received.count(b"data: ") < 5:
            received += connection.recv(4096)
    wait_until(lambda: counts()[2] > before[2])
    finished, left, read, written = (after - earlier for after, earlier in zip(counts(), before, strict=True))
    assert finished == 0
    assert left == 1
    assert read == 3
    assert 5 <= written < 16 * 250

    list(server.client.completions.create(model=llama.name, stream=True, **SMALL))
    wait_until(lambda: counts()[:2] == [before[0] + 1, before[1] + 1])


def test_large_bodies_share_a_budget_which_a_slow_sender_cannot_keep(server):
    def status_of(body):
        return server.http.post("/v1/completions", json=body).status_code

    with server.begin_post("/v1/completions", 900_000) as silent:
        assert status_of(LARGE) == 200  # a size that is only stated holds nothing
        with server.begin_post("/v1/completions", 900_000, b" " * 800_000) as slow:
            # This route reads no body, so asking it cannot take the budget before the slow sender does.
            wait_until(lambda: server.http.post("/v1/models", json=LARGE).status_code == 503)
            assert status_of(LARGE) == 503
            pieces = iter([json.dumps(LARGE).encode()])  # of no stated size
            refused = server.http.post("/v1/completions", content=pieces, headers={"content-type": "application/json"})
            assert refused.status_code == 503
            assert refused.headers["retry-after"] == "1"
            assert status_of(SMALL) == 200
            while not select.select([slow], [], [], 0.5)[0]:
                slow.send(b" ")
            assert status_on(slow) == 408
            assert status_on(silent) == 408
    assert status_of(LARGE) == 200
    assert status_of(SMALL | {"user": "x" * 2_000_000}) == 200  # alone, a body may pass the budget


def test_a_client_that_sends_all_of_a_refused_body_before_it_reads_gets_the_answer(server):
    """urllib asks for the connection to be closed after the answer, which must not happen under its upload."""
    request = urllib.request.Request(f"{server.url}/v1/completions", b" " * 40_000_000)
    with pytest.raises(urllib.error.HTTPError, match="413"):
        urllib.request.urlopen(request, timeout=60)


def test_a_local_model_answers_to_its_path_and_never_shows_it(server, llama):
    replies = [server.http.post("/v1/completions", json=SMALL | {"model": name}) for name in (str(llama), "other")]
    replies += [server.http.get(path) for path in (f"/v1/models/{llama}", "/v1/models", "/health", "/metrics")]
    assert [reply.status_code for reply in replies] == [200, 404, 200, 200, 200, 200]
    for reply in replies:
        assert llama.name in reply.text
        assert str(llama.parent) not in reply.text


@pytest.mark.skipif(not psutil.LINUX, reason="it sets the limit of another process")
@pytest.mark.parametrize("sent", [b"", b"POST /v1/completions HTTP/1.1\r\n" + JSON_HEADERS + b"\r\n"])
def test_silent_clients_cannot_use_up_the_descriptors(server, sent):
    process = psutil.Process(server.process.pid)
    usual = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (128, usual[1]))
    address = server.url.removeprefix("http://").split(":")
    with ExitStack() as stack:
        stack.callback(process.rlimit, psutil.RLIMIT_NOFILE, usual)
        for _ in range(150):
            stack.enter_context(socket.create_connection(address, timeout=60)).sendall(sent)
        assert urllib.request.urlopen(f"{server.url}/health", timeout=60).status == 200


def test_sighup_leaves_a_server_without_a_terminal_running(server):
    server.process.send_signal(signal.SIGHUP)
    assert server.http.post("/v1/completions", json=SMALL).status_code == 200
    assert "stopping" not in server.log()


def test_sigterm_with_half_a_body(server):
    """It ends the shared server, so it is the last test to use that."""
    with server.begin_post("/v1/completions", 99, b"{") as half:
        assert server.http.get("/health").status_code == 200
        server.process.terminate()
        assert status_on(half) == 503
        assert server.process.wait(60) == 0
        assert "INFO omni_server: stopping" in server.log()
        assert "Traceback" not in server.log()


def test_a_port_in_use_is_a_setup_error():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="cannot listen"):
        bind(*taken.getsockname())


def test_ctrl_c_while_loading(llama):
    command = [OMNI, "serve", str(llama), "--port", "0", "--platform", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            wait_until(psutil.Process(process.pid).children)
            process.send_signal(signal.SIGINT)
            output, _ = process.communicate(timeout=60)  # a worker that was left would keep the pipe open
        finally:
            process.kill()
    assert process.returncode == 130
    assert all("omni_core: loading " in line or "listening at" in line for line in output.splitlines())
