"""`omni serve` as an operator meets it: while it loads, while it stops, and behind a proxy."""

import os
import shutil
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx2 as httpx
import pytest
import yaml

from omni_core.sdk import resolve_settings
from omni_server.settings import ServerSettings
from support.helpers import wait_until
from support.serving import Server, is_gone, suspended

DEPLOY = Path(__file__).parents[2] / "examples/deploy"
CHAT = {"model": "chat", "prompt": "Hi", "max_tokens": 40, "temperature": 0, "ignore_eos": True}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def state(http, path, **params):
    try:
        response = http.get(path, params=params)
    except httpx.TransportError:
        return None
    return response.status_code, response.json().get("status")


def test_a_server_is_alive_at_once_and_ready_model_by_model(llama, bert):
    with Server({"chat": llama, "vectors": bert}, "--shutdown-delay", 60, key="k", port=free_port()) as server:
        anyone = httpx.Client(base_url=server.url)
        wait_until(lambda: state(anyone, "/health"))
        assert (state(anyone, "/health"), state(anyone, "/ready")) == ((200, "loading"), (503, "loading"))

        wait_until(lambda: len(server.workers()) == 2)
        with suspended(server.workers()[1]):
            wait_until(lambda: state(anyone, "/ready", model="chat") == (200, "ready"))
            assert state(anyone, "/ready") == state(anyone, "/ready", model="vectors") == (503, "loading")
            assert server.http.post("/v1/completions", json=CHAT).status_code == 200
            early = [
                server.http.post("/v1/embeddings", json={"input": "a", **name}) for name in ({}, {"model": "vectors"})
            ]
            for refused in [*early, server.http.get("/v1/models"), server.http.get("/v1/videos")]:
                assert (refused.json()["error"]["code"], refused.headers["retry-after"]) == ("model_loading", "5")
        assert "serving chat, vectors at" in server.process.stdout.readline()
        assert (state(anyone, "/health"), state(anyone, "/ready")) == ((200, "ok"), (200, "ready"))
        assert state(anyone, "/ready", model="other")[0] == 404

        server.workers()[1].kill()
        wait_until(lambda: state(anyone, "/ready") == (503, "down"))
        assert (state(anyone, "/health"), state(anyone, "/ready", model="chat")) == ((200, "degraded"), (200, "ready"))

        server.process.terminate()
        wait_until(lambda: state(anyone, "/ready", model="chat") == (503, "stopping"))
        late = server.http.post("/v1/completions", json=CHAT)
        assert (late.status_code, late.headers["connection"]) == (200, "close")
        server.process.send_signal(2)  # Ctrl-C does not wait for the delay
        assert server.process.wait(30) == 0


def test_a_stop_during_loading_lets_the_loaded_models_finish(llama, bert):
    with Server({"chat": llama, "vectors": bert}, port=free_port()) as server, ThreadPoolExecutor(1) as client:
        wait_until(lambda: len(server.workers()) == 2)
        first, second = server.workers()
        second.suspend()
        wait_until(lambda: state(server.http, "/ready", model="chat") == (200, "ready"))
        with suspended(first):
            reply = client.submit(server.http.post, "/v1/completions", json=CHAT)
            server.wait_for("running", "chat", 1)
            server.process.terminate()
            wait_until(lambda: "stopping" in server.log())
        assert reply.result().json()["usage"]["completion_tokens"] == CHAT["max_tokens"]
        assert server.process.wait(30) == 0
        wait_until(lambda: is_gone(second))


@pytest.mark.skipif(not shutil.which("haproxy"), reason="HAProxy is not installed")
def test_two_servers_behind_a_proxy_are_restarted_in_turn_and_no_request_fails(llama):
    ports = {name: free_port() for name in ("PORT", "FIRST", "SECOND")}
    answers = Counter()
    is_over = threading.Event()

    def ask_again_and_again(stream):
        with httpx.Client(base_url=f"http://127.0.0.1:{ports['PORT']}", timeout=120) as http:
            while not is_over.wait(0.1):
                response = http.post("/v1/completions", json={**CHAT, "stream": stream})
                answers[response.status_code, '"length"' in response.text] += 1

    def start(name):
        flags = ["--shutdown-delay", 2, "--distributed-executor-backend", "inline"]
        return stack.enter_context(Server({"chat": llama}, *flags, port=ports[name]))

    def wait_for_requests(server):
        wait_until(lambda: state(server.http, "/ready") == (200, "ready"))
        wait_until(lambda: server.count("requests", route="/v1/completions", status=200) > 4)

    with ExitStack() as stack:
        servers = {name: start(name) for name in ("FIRST", "SECOND")}
        for server in servers.values():
            wait_until(lambda server=server: state(server.http, "/ready") == (200, "ready"))
        environment = os.environ | {name: str(port) for name, port in ports.items()}
        proxy = stack.enter_context(subprocess.Popen(["haproxy", "-q", "-f", DEPLOY / "haproxy.cfg"], env=environment))
        stack.callback(proxy.terminate)
        wait_until(lambda: state(httpx, f"http://127.0.0.1:{ports['PORT']}/ready") == (200, "ready"))
        clients = stack.enter_context(ThreadPoolExecutor(4))
        stack.callback(is_over.set)
        asking = [clients.submit(ask_again_and_again, stream) for stream in (True, False) * 2]
        for name, server in servers.items():
            wait_for_requests(server)
            server.process.terminate()
            assert server.process.wait(60) == 0
            wait_for_requests(start(name))
        is_over.set()
        for client in asking:
            client.result()
    assert list(answers) == [(200, True)]


def test_the_manifest_and_the_unit_give_a_stop_its_time():
    deployment, _ = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    arguments = pod["containers"][0]["args"]
    delay = float(arguments[arguments.index("--shutdown-delay") + 1])
    needed = delay + resolve_settings({}).section(ServerSettings).shutdown_timeout + 5
    unit = dict(line.split("=", 1) for line in (DEPLOY / "omni.service").read_text().splitlines() if "=" in line)
    assert f"--shutdown-delay {delay:g}" in unit["ExecStart"]
    assert min(pod["terminationGracePeriodSeconds"], int(unit["TimeoutStopSec"])) > needed
