"""A small Hugging Face hub on the loopback interface, which huggingface_hub can use too."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

MODEL = "team/tiny"
PAGE_ENTRIES = 3


class Request(NamedTuple):
    method: str
    name: str
    headers: object


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.requests = []
        self.token = None
        self.lists = True
        # The address to which everything is redirected, as by a mirror.
        self.upstream = None
        # For a file's name or "tree", the statuses and headers of its next answers.
        # None is no failure.
        self.failures = {}
        # What happens to the next bodies that storage sends.
        self.damage = []
        self.resumes = True

    def push(self, files):
        self.commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.files = self.commits[self.commit] = files

    def downloads(self, name):
        """The headers of each request for a large file's bytes."""
        gets = [r.headers for r in self.requests if (r.method, r.name) == ("GET", name)]
        return [headers for headers in gets if headers["host"].startswith("localhost")]

    def stop(self):
        self.shutdown()
        self.server_close()


@contextlib.contextmanager
def serving():
    hub = Hub()
    threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
    yield hub
    hub.stop()


def is_large(name):
    return name.endswith((".safetensors", ".bin"))


def entry(name, data):
    described = {"type": "file", "path": name, "size": len(data)}
    described["oid"] = hashlib.sha1(data).hexdigest()
    if is_large(name):
        sha256 = hashlib.sha256(data).hexdigest()
        described["lfs"] = {"oid": sha256, "size": len(data), "pointerSize": 130}
    return described


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)[1:]
        is_api = path.startswith("api/models/")
        parts = path.removeprefix("api/models/").split("/", 4)
        owner, model, verb, revision, name = parts + [""] * (5 - len(parts))
        name = verb if is_api else name
        hub.requests.append(Request(self.command, name, self.headers))
        if hub.upstream:
            return self.reply(308, location=hub.upstream + self.path)
        commit = hub.commit if revision in ["main", ""] else revision
        if verb == "storage":
            return self.send_large(hub.commits[commit][name])
        if hub.failures.get(name) and (failure := hub.failures[name].pop(0)):
            status, headers = failure
            return self.reply(status, **headers)
        if f"{owner}/{model}" == "old/name":
            return self.reply(307, location=self.path.replace("old/name", MODEL))
        if f"{owner}/{model}" != MODEL:
            return self.reply(401, x_error_code="RepoNotFound")
        if hub.token and self.headers["authorization"] != f"Bearer {hub.token}":
            return self.reply(401, x_error_code="GatedRepo")
        if commit not in hub.commits:
            return self.reply(404, x_error_code="RevisionNotFound")
        if verb == "resolve":
            return self.describe(commit, name)
        if verb == "tree":
            return self.send_page(hub.commits[commit]) if hub.lists else self.reply(404)
        return self.reply(200, json.dumps({"id": MODEL, "sha": commit}).encode())

    do_HEAD = do_GET

    def describe(self, commit, name):
        data = self.server.commits[commit].get(name)
        if data is None:
            return self.reply(404, x_error_code="EntryNotFound", x_repo_commit=commit)
        described = entry(name, data)
        if not is_large(name):
            return self.reply(200, data, x_repo_commit=commit, etag=f'"{described["oid"]}"')
        path = self.path.replace("/resolve/main/", f"/resolve/{commit}/")
        return self.reply(
            302,
            location=f"http://localhost:{self.server.server_port}"
            + path.replace("/resolve/", "/storage/"),
            x_repo_commit=commit,
            x_linked_etag=f'"{described["lfs"]["oid"]}"',
            x_linked_size=len(data),
        )

    def send_page(self, files):
        address = urlsplit(self.path)
        query = parse_qs(address.query)
        assert query["recursive"][0].lower() == "true"
        folders = sorted({name.rpartition("/")[0] for name in files} - {""})
        entries = [{"type": "directory", "path": name, "size": 0, "oid": "0"} for name in folders]
        entries += [entry(*file) for file in files.items()]
        start = int(query.get("cursor", [0])[0])
        end = start + PAGE_ENTRIES
        following = f"{self.server.url}{address.path}?recursive=true&cursor={end}"
        link = {"link": f'<{following}>; rel="next"'} if end < len(entries) else {}
        self.reply(200, json.dumps(entries[start:end]).encode(), **link)

    def send_large(self, data):
        hub = self.server
        start = int(self.headers.get("range", "bytes=0-")[6:-1]) if hub.resumes else 0
        damage = hub.damage.pop(0) if hub.damage else bytes
        part = {"content_range": f"bytes {start}-{len(data) - 1}/{len(data)}"} if start else {}
        length = len(data) - start
        self.reply(206 if start else 200, damage(data[start:]), content_length=length, **part)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"content_length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
