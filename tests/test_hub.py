"""The hub client, against a small hub on the loopback interface."""

import hashlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from support import contents, halfbyte, refused

MODEL = "team/tiny"
COMMIT = "ab" * 20
WEIGHTS = "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.rsplit("/", 1)[-1]
        hub.requests.append((self.command, name, self.headers))
        data = hub.files.get(name)
        if self.path.startswith("/storage/"):
            return self.send_weights(data)
        model, revision = self.path[1:].removesuffix(f"/{name}").split("/resolve/")
        if hub.status:
            return self.reply(hub.status)
        if model == "old/name":
            return self.reply(307, location=self.path.replace(model, MODEL))
        if model != MODEL:
            return self.reply(401, x_error_code="RepoNotFound")
        if hub.token and self.headers["authorization"] != f"Bearer {hub.token}":
            return self.reply(401, x_error_code="GatedRepo")
        if revision not in ["main", COMMIT]:
            return self.reply(404, x_error_code="RevisionNotFound")
        if data is None:
            return self.reply(404, x_error_code="EntryNotFound", x_repo_commit=COMMIT)
        if name != WEIGHTS:
            etag = f'"{hashlib.sha1(data).hexdigest()}"'
            return self.reply(200, data, x_repo_commit=COMMIT, etag=etag)
        link = {
            "x_linked_etag": f'"{hashlib.sha256(data).hexdigest()}"',
            "x_linked_size": len(data),
        }
        storage = f"http://localhost:{hub.server_port}/storage/{name}"
        return self.reply(302, x_repo_commit=COMMIT, location=storage, **link)

    do_HEAD = do_GET

    def send_weights(self, data):
        start = int(self.headers.get("range", "bytes=0-")[6:-1])
        damage = self.server.damage.pop() if self.server.damage else bytes
        self.reply(206 if start else 200, damage(data[start:]), content_length=len(data) - start)

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"content_length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.requests, server.damage = contents(llama), [], []
    server.token = server.status = None
    server.url, server.cache = f"http://127.0.0.1:{server.server_port}", tmp_path / "home" / "hub"
    for name in [
        "HF_HUB_CACHE",
        "HUGGINGFACE_HUB_CACHE",
        "HF_HUB_OFFLINE",
        "HF_TOKEN",
        "HF_TOKEN_PATH",
    ]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HF_HOME", str(server.cache.parent))
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def answer(model, *options, **settings):
    return halfbyte("run", model, "Hi", "--max-tokens", 5, *options, **settings)


def test_downloads_go_to_the_cache_that_python_reads(hub, llama):
    assert answer(MODEL).stdout == answer(llama).stdout
    path = Path(hf_hub_download(MODEL, WEIGHTS, cache_dir=hub.cache, local_files_only=True))
    assert path.read_bytes() == hub.files[WEIGHTS]
    assert path.resolve().name == hashlib.sha256(hub.files[WEIGHTS]).hexdigest()
    hub.requests.clear()
    answer(MODEL)
    assert [request[:2] for request in hub.requests] == [("HEAD", "config.json")]


def test_what_python_downloaded_works_offline(hub, llama):
    offline = {"HF_HUB_OFFLINE": "1"}
    refused("run", MODEL, "Hi", env=offline, naming=[MODEL, "HF_HUB_OFFLINE"])
    assert not hub.requests
    for name in sorted(hub.files):
        if name == WEIGHTS:
            refused("run", MODEL, "Hi", env=offline, naming=[WEIGHTS, "not in the cache"])
        hf_hub_download(MODEL, name, cache_dir=hub.cache, endpoint=hub.url)
    hub.requests.clear()
    assert answer(MODEL, env=offline).stdout == answer(llama).stdout
    assert not hub.requests


def test_quantize_fetches_the_companion_files(hub, out):
    halfbyte("quantize", "old/name", "-o", out, "--revision", COMMIT)
    assert contents(out).keys() == hub.files.keys()


def test_missing_models_and_revisions(hub):
    refused("run", "team/absent", "Hi", naming=["team/absent", "check the name"])
    refused("run", MODEL, "Hi", "--revision", "v9", naming=["--revision"])
    assert not hub.cache.exists()


def test_a_gated_model_needs_the_token_which_storage_never_sees(hub):
    hub.token = "secret"
    refused("run", MODEL, "Hi", naming=[MODEL, "gated", "HF_TOKEN"])
    answer(MODEL, env={"HF_TOKEN": "secret"})
    _, _, storage_headers = [r for r in hub.requests if r[:2] == ("GET", WEIGHTS)][-1]
    assert storage_headers["host"].startswith("localhost")
    assert "authorization" not in storage_headers
    (hub.cache.parent / "token").write_text("secret\n")
    assert answer(MODEL).stderr == ""


def test_the_cache_serves_when_the_hub_fails(hub):
    hub.status = 503
    refused("run", MODEL, "Hi", naming=["503"])
    hub.status = None
    expected = answer(MODEL).stdout
    hub.shutdown()
    hub.server_close()
    result = answer(MODEL)
    assert result.stdout == expected
    assert "cached copy" in result.stderr
    refused("run", "team/other", "Hi", naming=["team/other", "check the connection"])


def test_a_broken_download_resumes(hub, llama):
    hub.damage = [lambda data: data[:1000]] * 2
    assert answer(MODEL).stdout == answer(llama).stdout
    assert "bytes=2000-" in [headers["range"] for _, _, headers in hub.requests]


@pytest.mark.parametrize(
    ("damage", "words"),
    [([lambda data: data[::-1]], "checksum"), ([lambda data: data[:9]] * 3, "connection")],
)
def test_a_bad_download_is_not_kept(damage, words, hub):
    hub.damage = damage
    refused("run", MODEL, "Hi", naming=[WEIGHTS, words])
    kept = {path.read_bytes() for path in hub.cache.rglob("*") if path.is_file()}
    # An empty file marks one that the hub lacks.
    assert kept - {b""} == {hub.files["config.json"], COMMIT.encode()}
    answer(MODEL)
