"""A Hugging Face hub on loopback, which can stall, fail and change its files."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

STALLS_AFTER = 2**24  # bytes of one answer, until `goes_on` is set


class Hub(ThreadingHTTPServer):
    """It has the one repository `test/tiny`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.asked = []  # the path of every request
        self.sent = []  # the name, first byte and length of every answer that held weights
        self.goes_on = threading.Event()
        # Given a request's method and path, it returns a status, "silence", "cut", "corrupt" or
        # "no ranges", or None to answer as usual.
        self.fault = lambda method, path: None

    def upload(self, files):
        self.main = hashlib.sha1(bytes(len(self.commits))).hexdigest()
        self.commits[self.main] = self.files = files

    def fail_once(self, fault, method, ending):
        faults = [fault]

        def once(asked_method, path):
            is_hit = faults and asked_method == method and re.search(ending, path)
            return faults.pop() if is_hit else None

        self.fault = once
        return faults

    def go_offline(self):
        self.goes_on.set()
        self.shutdown()
        self.server_close()


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        hub.asked.append(path)
        self.fault = hub.fault(self.command, path)
        found = re.search(r"test/tiny(?:/(revision|tree|resolve)/([^/]+)/?(.*))?$", path)
        if self.fault == "silence":
            hub.goes_on.wait()
            self.answer(404)  # ends an abandoned call, which would otherwise retry into later tests
        elif isinstance(self.fault, int):
            self.answer(self.fault)
        elif not found:
            self.answer(404, {"X-Error-Code": "RepoNotFound"})
        else:
            kind, revision, name = found.groups()
            self.answer_about(hub.main if revision in (None, "main") else revision, kind, name)

    do_HEAD = do_GET

    def answer_about(self, commit, kind, name):
        if (files := self.server.commits.get(commit)) is None:
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif kind == "tree":
            tree = [
                {"type": "file", "path": n, "size": len(data), "oid": _hash(data)}
                for n, data in files.items()
            ]
            self.answer(200, body=json.dumps(tree).encode())
        elif kind != "resolve":
            siblings = [{"rfilename": name} for name in files]
            about = {"id": "test/tiny", "sha": commit, "siblings": siblings}
            self.answer(200, body=json.dumps(about).encode())
        elif name not in files:
            self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        else:
            self.send_file(commit, name, files[name])

    def send_file(self, commit, name, data):
        headers = {"X-Repo-Commit": commit, "ETag": _hash(data)}
        status = 200
        first = 0
        body = data
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if wanted and self.fault != "no ranges":
            status = 206
            first = int(wanted[1])
            body = data[first : int(wanted[2] or len(data)) + 1]
            headers["Content-Range"] = f"bytes {first}-{first + len(body) - 1}/{len(data)}"
        if self.command == "GET" and name.endswith((".gguf", ".safetensors")):
            self.server.sent.append((name, first, len(body)))
        self.answer(status, headers, body[::-1] if self.fault == "corrupt" else body)

    def answer(self, status, headers=None, body=b"{}"):
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "HEAD":
                return
            self.wfile.write(body[: len(body) // 2 if self.fault == "cut" else STALLS_AFTER])
            if len(body) > STALLS_AFTER:
                self.server.goes_on.wait()
                self.wfile.write(body[STALLS_AFTER:])

    def log_message(self, *_):
        pass


def _hash(data):
    return hashlib.sha256(data).hexdigest()
