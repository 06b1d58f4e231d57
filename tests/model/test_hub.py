"""Downloads from a hub of our own: only what is needed, with progress, and never twice."""

import hashlib
import json
import re
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import psutil
import pytest
import requests

from tests.support.fixtures import RANDOM_LLADA, ROOT, shard, variant
from tests.support.gguf_writer import write_gguf
from tests.support.server import Server, environment, wait_for

REQUEST = {"prompt": "hi", "max_tokens": 32, "ignore_eos": True}


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's protocol as a download of the one model `test/tiny` needs."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        hub = self.server
        hub.asked.append(path)
        status = 200
        headers = {"X-Repo-Commit": hub.commit}
        if "test/tiny" not in path:
            status = 404
            headers = {"X-Error-Code": "RepoNotFound"}
            body = b"{}"
        elif "/resolve/" in path:
            body = hub.files[name := path.split("/", 5)[5]]
            headers["ETag"] = hashlib.sha256(body).hexdigest()
            if first := int(self.headers.get("Range", "bytes=0-")[6:-1]):
                headers["Content-Range"] = f"bytes {first}-{len(body) - 1}/{len(body)}"
                status = 206
                body = body[first:]
            if self.command == "GET" and name.endswith((".gguf", ".safetensors")):
                hub.sent.append((name, first))
                body = body[::-1] if hub.corrupts else body
        elif "/tree/" in path:
            tree = [
                {
                    "type": "file",
                    "path": n,
                    "size": len(data),
                    "oid": hashlib.sha256(data).hexdigest(),
                }
                for n, data in hub.files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": "test/tiny", "sha": hub.commit, "siblings": siblings}).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            if self.command == "GET":
                self.wfile.write(body[: 2**24])
                if len(body) > 2**24:  # a large file stalls here
                    hub.goes_on.wait()
                    self.wfile.write(body[2**24 :])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    shard(folder := variant(tmp_path, RANDOM_LLADA))
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        server.sent = []
        server.commit = "a" * 40
        server.goes_on = threading.Event()
        server.corrupts = False
        server.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        server.files |= {"modeling_llada.py": b"raise SystemExit", "pytorch_model.bin": b"pickle"}
        url = f"http://127.0.0.1:{server.server_port}"
        cache = str(tmp_path / "hub")
        server.env = {"HF_ENDPOINT": url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
        server.env |= {"HF_HUB_CACHE": cache, "HF_HUB_ETAG_TIMEOUT": "5"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.goes_on.set()
        server.shutdown()


def go_offline(hub):
    hub.shutdown()
    hub.server_close()


def opened(hub, source, free=10**12, room=10**12):
    """Open it in a process of its own, since the hub's client reads its settings only once."""
    code = (
        "import shutil, sys, types; from model.checkpoint.locate import Locator\n"
        f"shutil.disk_usage = lambda _: types.SimpleNamespace(free={free})\n"
        f"Locator(room={room}).checkpoint({source!r}).open(); print('opened')"
    )
    done = subprocess.run(
        [sys.executable, "-c", code],
        cwd=ROOT,
        env=environment(**hub.env),
        capture_output=True,
        text=True,
    )
    return (done.stdout or done.stderr).splitlines()[-1]


def test_a_hub_model_downloads_once_and_then_needs_no_network(hub):
    with Server("--model", "test/tiny", env=hub.env) as server:
        first = server.generate(**REQUEST)
        assert first["model"] == "test/tiny" and "downloading" in server.log
        assert not [path for path in hub.asked if path.endswith((".py", ".bin"))]
        hub.asked.clear()
        psutil.Process(pid := server.health()["worker_pid"]).kill()
        wait_for(lambda: server.health()["worker_pid"] not in (pid, None))
        assert server.generate(**REQUEST)["token_ids"] == first["token_ids"]
        assert hub.asked == []
    hub.commit = "b" * 40
    hub.sent = []  # with the same weights, which need no disk
    assert opened(hub, "test/tiny", free=0) == "opened" and hub.sent == []
    go_offline(hub)
    assert opened(hub, "test/tiny") == "opened"


def test_a_gguf_download_shows_its_progress_and_resumes_after_ctrl_c(hub, tmp_path):
    write_gguf(RANDOM_LLADA, tmp_path / "m-Q8_0.gguf", {"": "Q8_0"}, split_max_tensors=20)
    hub.files = {f"Q8_0/{file.name}": file.read_bytes() for file in sorted(tmp_path.glob("*.gguf"))}
    parts = list(hub.files)
    hub.files[parts[-1]] += bytes(2**25)
    hub.files |= {"m-Q4_K_M.gguf": b"another", "README.md": b""}
    with Server("--model", "test/tiny:Q8_0", env=hub.env, ready=False) as server:
        progress = r"downloading test/tiny: 1\d\.\d\d of 3\d\.\d\d MB \(\d\d%\)"
        wait_for(lambda: re.fullmatch(progress, server.health()["error"]))
        refusal = requests.post(f"{server.url}/generate", json=REQUEST)
        assert refusal.status_code == 503 and re.search(progress, refusal.text)
        server.process.send_signal(signal.SIGINT)
        server.process.wait(20)
    assert sorted(hub.sent) == [(name, 0) for name in parts]
    hub.sent.clear()
    hub.goes_on.set()
    with Server("--model", "hf.co/test/tiny:q8_0", env=hub.env) as server:
        assert len(server.generate(**REQUEST)["token_ids"]) == 32
    assert hub.sent == [(parts[-1], hub.sent[0][1])] and hub.sent[0][1] >= 10**7
    assert not list(tmp_path.rglob("*.incomplete"))
    go_offline(hub)
    assert opened(hub, "test/tiny:Q8_0") == "opened"


def test_what_cannot_fit_is_not_fetched_and_what_arrives_damaged_is_not_kept(hub, tmp_path):
    hub.files["m.Q4_K_M.gguf"] = bytes(1000)
    assert "not enough memory" in opened(hub, "test/tiny:Q4_K_M", room=999)
    assert "HF_HOME=" in opened(hub, "test/tiny", free=999) and hub.sent == []
    hub.corrupts = True
    assert "arrived damaged" in opened(hub, "test/tiny")
    assert not list(tmp_path.rglob("*.incomplete"))


@pytest.mark.parametrize(
    ("online", "message"), [(True, "nor a model on the hub"), (False, "Check the network")]
)
def test_a_model_that_cannot_be_fetched_says_why(hub, online, message):
    if not online:
        go_offline(hub)
    with Server("--model", "test/absent", env=hub.env, ready=False) as server:
        wait_for(lambda: server.health()["status"] == "failed")
        assert message in server.health()["error"]
        assert "Traceback" not in server.log
