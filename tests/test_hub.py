"""The hub client, against a small hub on the loopback interface."""

import contextlib
import hashlib
import json
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import (
    _CACHED_NO_EXIST,
    get_cached_repo_tree,
    hf_hub_download,
    scan_cache_dir,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import WeakFileLock
from mock_hub import MODEL, serving
from support import command, contents, halfbyte, refused, save_model

WEIGHTS = "model.safetensors"
OFFLINE = {"HF_HUB_OFFLINE": "1"}
BUSY = (503, {"retry_after": 0})
EXTRAS = {
    "1_Pooling/config.json": b"{}",
    "modules.json": b'[{"path": ""}, {"path": "1_Pooling"}]',
    "notes/a b#1 é%20.txt": b"odd name",
    ".eval_results/scores.yaml": b"",
}


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    for name in [
        "HF_HUB_CACHE",
        "HUGGINGFACE_HUB_CACHE",
        "HF_HUB_OFFLINE",
        "TRANSFORMERS_OFFLINE",
        "HF_TOKEN",
        "HUGGING_FACE_HUB_TOKEN",
        "HF_TOKEN_PATH",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN",
    ]:
        monkeypatch.delenv(name, raising=False)
    with serving() as server:
        server.push(contents(llama))
        server.cache = tmp_path / "home" / "hub"
        server.folder = server.cache / "models--team--tiny"
        monkeypatch.setenv("HF_HOME", str(server.cache.parent))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1,localhost")
        yield server
    # Whatever happened, Python must find the cache sound.
    if server.folder.exists():
        assert scan_cache_dir(server.cache).warnings == []


def answer(model, *options, **settings):
    return halfbyte("run", model, "Hi", "--max-tokens", 5, *options, **settings)


def python_downloads(hub, *names):
    for name in names:
        with contextlib.suppress(EntryNotFoundError):
            hf_hub_download(MODEL, name, cache_dir=hub.cache, endpoint=hub.url, token=False)


def python_finds(hub, name):
    """The file's bytes, `_CACHED_NO_EXIST`, or None if the cache cannot tell."""
    found = try_to_load_from_cache(MODEL, name, cache_dir=hub.cache)
    return Path(found).read_bytes() if isinstance(found, str) else found


def test_downloads_go_to_the_cache_that_python_reads(hub, llama):
    assert answer(MODEL).stdout == answer(llama).stdout
    path = Path(hf_hub_download(MODEL, WEIGHTS, cache_dir=hub.cache, local_files_only=True))
    assert path.read_bytes() == hub.files[WEIGHTS]
    assert path.resolve().name == hashlib.sha256(hub.files[WEIGHTS]).hexdigest()
    hub.requests.clear()
    answer(MODEL)
    assert [request[:2] for request in hub.requests] == [("HEAD", "config.json")]


@pytest.mark.parametrize("switch", ["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
def test_what_python_downloaded_works_offline(switch, hub, llama):
    offline = {switch: "1"}
    refused("run", MODEL, "Hi", env=offline, naming=[MODEL, switch])
    assert not hub.requests
    python_downloads(hub, "special_tokens_map.json", *hub.files.keys() - {WEIGHTS})
    refused("run", MODEL, "Hi", env=offline, naming=[WEIGHTS, "not in the cache"])
    python_downloads(hub, WEIGHTS)
    hub.requests.clear()
    assert answer(MODEL, env=offline).stdout == answer(llama).stdout
    assert not hub.requests


def test_offline_a_file_is_absent_only_if_the_cache_says_so(hub):
    name = "generation_config.json"
    del hub.files[name]
    python_downloads(hub, *hub.files)
    assert f"{name}, which is not in the cache" in answer(MODEL, env=OFFLINE).stderr
    python_downloads(hub, name, "special_tokens_map.json")
    assert answer(MODEL, env=OFFLINE).stderr == ""


def test_only_the_hubs_own_word_marks_a_file_absent(hub):
    name = "generation_config.json"
    for headers in [{}, {"x_error_code": "EntryNotFound"}, {"x_repo_commit": hub.commit}]:
        hub.failures[name] = [(404, headers)] * 9
        answer(MODEL)
        assert python_finds(hub, name) is None
    assert python_finds(hub, "hf_quant_config.json") is _CACHED_NO_EXIST
    hub.failures.clear()
    answer(MODEL)
    assert python_finds(hub, name) == hub.files[name]


def test_quantize_takes_every_listed_file_but_other_weights(hub, out):
    hub.files |= EXTRAS
    kept = dict(hub.files)
    others = ["pytorch_model.bin", "onnx/model.onnx", "original/consolidated.00.pth"]
    hub.files |= dict.fromkeys(others, b"weights")
    notes = halfbyte("quantize", "old/name", "-o", out, "--revision", hub.commit).stderr
    written = contents(out)
    assert written.keys() == {*kept, "README.md"}
    assert {name for name in kept if written[name] != kept[name]} == {"config.json", WEIGHTS}
    assert all(name in notes for name in others)
    assert not {request.name for request in hub.requests} & set(others)


def test_each_client_reads_the_others_listing(hub, out):
    hub.files |= EXTRAS
    halfbyte("quantize", MODEL, "-o", out)
    listed = get_cached_repo_tree(MODEL, cache_dir=hub.cache)
    assert {file.path: file.size for file in listed} == {k: len(v) for k, v in hub.files.items()}
    snapshot = snapshot_download(MODEL, cache_dir=hub.cache, local_files_only=True)
    assert contents(Path(snapshot)) == hub.files

    other = hub.cache.with_name("python")
    snapshot_download(MODEL, cache_dir=other, endpoint=hub.url, token=False, max_workers=1)
    env = OFFLINE | {"HF_HUB_CACHE": str(other)}
    assert halfbyte("quantize", MODEL, "-o", out.with_name("again"), env=env).stderr == ""
    assert contents(out.with_name("again")) == contents(out)


def test_a_mirror_without_listings_gives_the_files_that_can_be_named(hub, out):
    hub.lists = False
    settings = json.loads(hub.files["tokenizer_config.json"])
    settings["auto_map"] = {"AutoTokenizer": ["tokenization_own.Own", None]}
    hub.files |= {
        "tokenizer_config.json": json.dumps(settings).encode(),
        "tokenization_own.py": b"from .helpers import split\n",
        "helpers.py": b"",
        "LICENSE": b"terms",
        "modules.json": EXTRAS["modules.json"],
        "1_Pooling/config.json": b"{}",
    }
    assert "cannot be listed" in halfbyte("quantize", MODEL, "-o", out).stderr
    assert contents(out).keys() == {*hub.files, "README.md"}
    assert not (hub.folder / "trees").exists()


def test_a_listing_that_breaks_off_is_not_kept(hub, out):
    hub.failures["tree"] = [None, (404, {})]
    assert "cannot be listed" in halfbyte("quantize", MODEL, "-o", out).stderr
    assert not (hub.folder / "trees").exists()


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_partly_filled_cache_is_not_taken_as_whole(is_listed, hub, out):
    names = ["config.json", WEIGHTS]
    if is_listed:
        options = {"endpoint": hub.url, "token": False, "allow_patterns": names}
        snapshot_download(MODEL, cache_dir=hub.cache, **options)
    python_downloads(hub, *names)
    notes = halfbyte("quantize", MODEL, "-o", out, env=OFFLINE).stderr
    assert "holds no tokenizer" in notes
    assert ("generation_config.json" if is_listed else "cannot be listed") in notes
    halfbyte("quantize", MODEL, "-o", out, "--force")
    assert contents(out).keys() == {*hub.files, "README.md"}


def test_missing_models_and_revisions(hub):
    refused("run", "team/absent", "Hi", naming=["team/absent", "check the name"])
    refused("run", MODEL, "Hi", "--revision", "v9", naming=["--revision"])
    assert not hub.cache.exists()


@pytest.mark.parametrize("variable", ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"])
def test_a_gated_model_needs_the_token_which_storage_never_sees(variable, hub):
    hub.token = "secret"
    refused("run", MODEL, "Hi", naming=[MODEL, "gated", "HF_TOKEN"])
    withheld = {variable: "secret", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    refused("run", MODEL, "Hi", env=withheld, naming=["HF_HUB_DISABLE_IMPLICIT_TOKEN"])
    answer(MODEL, env={variable: "secret"})
    [headers] = hub.downloads(WEIGHTS)
    assert "authorization" not in headers
    (hub.cache.parent / "token").write_text("secret\r\n")
    assert answer(MODEL).stderr == ""


def test_a_mirror_may_redirect_to_another_host(hub, out):
    with serving() as mirror:
        mirror.upstream = hub.url
        env = {"HF_ENDPOINT": mirror.url, "HF_TOKEN": "for the mirror"}
        assert halfbyte("quantize", MODEL, "-o", out, env=env).stderr == ""
    assert python_finds(hub, WEIGHTS) == hub.files[WEIGHTS]
    assert not any("authorization" in request.headers for request in hub.requests)


def test_the_cache_serves_when_the_hub_fails(hub):
    hub.failures["config.json"] = [BUSY] * 8
    refused("run", MODEL, "Hi", naming=["503"])
    expected = answer(MODEL).stdout
    hub.failures["config.json"] = [BUSY]
    results = [answer(MODEL)]
    hub.stop()
    results.append(answer(MODEL))
    assert all(result.stdout == expected and "cached copy" in result.stderr for result in results)
    refused("run", "team/other", "Hi", naming=["team/other", "check the connection"])


def test_a_busy_hub_is_asked_again_for_what_the_cache_lacks(hub, llama):
    python_downloads(hub, "config.json")
    hub.failures = {"config.json": [BUSY], "tokenizer.json": [BUSY] * 2, WEIGHTS: [BUSY] * 2}
    assert answer(MODEL).stdout == answer(llama).stdout


def test_the_hub_decides_how_long_to_wait(hub):
    limits = '"api";r=5;t=9000, "resolvers";r=0;t={}'
    for headers in [{"retry_after": 3600}, {"ratelimit": limits.format(3599), "retry_after": 0}]:
        hub.failures["config.json"] = [(429, headers)]
        refused("run", MODEL, "Hi", naming=["429", "60 minutes"])
    hub.failures[WEIGHTS] = [(429, {"ratelimit": limits.format(1)})]
    assert "waiting 2 s" in answer(MODEL).stderr


def test_a_download_goes_on_for_as_long_as_it_advances(hub):
    hub.damage = [lambda data: data[:1000]] * 8
    answer(MODEL)
    ranges = [headers["range"] for headers in hub.downloads(WEIGHTS)]
    assert ranges == [None] + [f"bytes={start}-" for start in range(1000, 9000, 1000)]
    assert python_finds(hub, WEIGHTS) == hub.files[WEIGHTS]


def interrupt_download(hub):
    """Leaves the first 1000 bytes of the weights in the cache."""

    def cut(data):
        hub.failures[WEIGHTS] = [BUSY] * 7
        return data[:1000]

    hub.damage = [cut]
    refused("run", MODEL, "Hi", naming=[WEIGHTS, "503"])
    [partial] = hub.folder.glob("blobs/*.incomplete")
    return partial


@pytest.mark.parametrize("trouble", [None, "no ranges", "wrong bytes"])
def test_the_next_run_continues_a_download(trouble, hub):
    partial = interrupt_download(hub)
    assert python_finds(hub, WEIGHTS) is None
    hub.resumes = trouble != "no ranges"
    if trouble == "wrong bytes":
        partial.write_bytes(bytes(1000))
    hub.requests.clear()
    answer(MODEL)
    assert hub.downloads(WEIGHTS)[0]["range"] == "bytes=1000-"
    assert python_finds(hub, WEIGHTS) == hub.files[WEIGHTS]
    assert not partial.exists()


def test_a_bad_download_is_not_kept(hub):
    hub.damage = [lambda data: data[::-1]]
    refused("run", MODEL, "Hi", naming=[WEIGHTS, "checksum"])
    assert set(contents(hub.folder / "blobs").values()) <= set(hub.files.values())
    assert python_finds(hub, WEIGHTS) is None
    answer(MODEL)


def test_a_branch_moves_only_once_its_new_snapshot_is_whole(hub, tmp_path):
    hub.files["extra.txt"] = b"old"
    before, old_commit = answer(MODEL).stdout, hub.commit
    python_downloads(hub, "extra.txt")
    hub.push(contents(save_model(tmp_path / "new", num_hidden_layers=1)) | {"extra.txt": b"new"})
    interrupt_download(hub)
    assert answer(MODEL, env=OFFLINE).stdout == before
    hub.failures["extra.txt"] = [(403, {})]
    assert f"stays at commit {old_commit}" in halfbyte("inspect", MODEL).stderr
    assert python_finds(hub, WEIGHTS) == hub.commits[old_commit][WEIGHTS]
    # `inspect` needs no tokenizer, but whoever used the old one must find the new.
    halfbyte("inspect", MODEL)
    assert {name: python_finds(hub, name) for name in hub.files} == hub.files
    assert answer(MODEL, env=OFFLINE).stdout != before


def test_a_download_waits_for_pythons_lock_and_takes_its_file(hub):
    python_downloads(hub, "config.json")
    blob = hashlib.sha256(hub.files[WEIGHTS]).hexdigest()
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with WeakFileLock(hub.cache / ".locks" / hub.folder.name / f"{blob}.lock"):
        process = subprocess.Popen(command("inspect", MODEL), **pipes)
        assert "waiting for another program" in process.stderr.readline()
        (hub.folder / "blobs" / blob).write_bytes(hub.files[WEIGHTS])
    process.communicate()
    assert process.returncode == 0
    assert not hub.downloads(WEIGHTS)


def test_the_cache_is_found_as_python_finds_it_and_may_do_without_links(hub):
    place = {
        "HF_HOME": str(hub.cache / "unused"),
        "BASE": str(hub.cache.parent),
        "HF_HUB_CACHE": "${BASE}/hub",
    }
    answer(MODEL, env=place | {"HF_HUB_DISABLE_SYMLINKS": "1"})
    assert python_finds(hub, WEIGHTS) == hub.files[WEIGHTS]
    assert not any(path.is_symlink() for path in hub.folder.rglob("*"))


def test_a_gguf_file_is_named_after_its_repository(hub, llama, tmp_path):
    halfbyte("quantize", llama, "-o", file := tmp_path / "a.gguf", "--format", "q8_0")
    hub.push({"small/a.gguf": file.read_bytes(), "b.gguf": b"not wanted"})
    expected = answer(file).stdout
    assert answer(f"{MODEL}:small/a.gguf").stdout == expected
    assert answer(f"{MODEL}:small/a.gguf", env=OFFLINE).stdout == expected
    refused("run", f"{MODEL}:c.gguf", "Hi", naming=["has no c.gguf"])
