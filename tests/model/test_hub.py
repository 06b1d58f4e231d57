"""Downloads from a hub of our own: only what is needed, with progress, and never twice."""

import json
import re
import shutil
import signal
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as hf
import psutil
import pytest
import requests
from safetensors.torch import load, save

from engine.errors import EngineError
from engine.messages import Heartbeat
from engine.params.options import EngineOptions
from engine.worker.downloads import list_models, pull
from engine.worker.startup import Startup
from model.checkpoint import network
from model.checkpoint.locate import Locator
from model.errors import LoadError
from model.runtime import hardware
from model.runtime.footprint import Footprint
from tests.support.fixtures import GEMMA, QWEN, RANDOM_LLADA, shard, variant
from tests.support.gguf_writer import write_gguf
from tests.support.hub import Hub, files_in
from tests.support.modelopt import write_modelopt
from tests.support.server import RUN, Server, environment, wait_for

REQUEST = {"prompt": "hi", "max_tokens": 32, "ignore_eos": True}
SHARD = "model-1.safetensors"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's client reads its settings only once, so for this process they are patched."""
    shard(folder := variant(tmp_path, RANDOM_LLADA))
    hub = Hub()
    others = {"modeling_llada.py": b"raise SystemExit", "pytorch_model.bin": b"pickle"}
    hub.upload(files_in(folder) | others | {"trainer_state.json": b"{}"})
    cache = str(tmp_path / "hub")
    hub.env = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
    hub.env |= {"HF_HUB_CACHE": cache, "HF_HUB_ETAG_TIMEOUT": "20"}
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": cache,
        "HF_HUB_OFFLINE": False,
        "HF_HUB_ETAG_TIMEOUT": 20,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(hf.constants, name, value)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
    monkeypatch.setattr(network, "time", SimpleNamespace(sleep=lambda _: None))
    threading.Thread(target=hub.serve_forever, args=[0.02]).start()
    yield hub
    hub.go_offline()


@pytest.fixture(scope="module")
def ggufs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ggufs")
    for kind in ("Q4_0", "Q5_0", "Q8_0", "F32"):
        write_gguf(GEMMA, folder / f"m-{kind}.gguf", {"": kind})
    return folder


def opened(source="test/tiny", revision=None):
    checkpoint = Locator().checkpoint(source, revision)
    checkpoint.open()
    return checkpoint


def planned(model, **options):
    options = EngineOptions(model=model, device="cpu", kernels="torch", **options)
    return Startup(options, None, lambda _: None, Heartbeat()).loader.plan


def upload_other_weights(hub):
    doubled = {name: 2 * tensor for name, tensor in load(hub.files[SHARD]).items()}
    hub.upload(hub.files | {SHARD: save(doubled)})


def listed(capsys):
    capsys.readouterr()
    list_models(as_json=True)
    return [(model["model"], model["revision"]) for model in json.loads(capsys.readouterr().out)]


def test_a_hub_model_downloads_once_and_then_needs_no_network(hub):
    with Server("--model", "test/tiny", env=hub.env) as server:
        first = server.generate(**REQUEST)
        assert first["model"] == "test/tiny" and "downloading" in server.log
        assert not [path for path in hub.asked if path.endswith((".py", ".bin", "state.json"))]
        hub.asked.clear()
        psutil.Process(pid := server.health()["worker_pid"]).kill()
        wait_for(lambda: server.health()["worker_pid"] not in (pid, None))
        assert server.generate(**REQUEST)["token_ids"] == first["token_ids"]
        assert opened().fingerprint() == server.health()["fingerprint"]
    assert hub.asked == []


def cache_with_transformers(hub):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    hub.upload(files_in(QWEN) | {"trainer_state.json": b"{}"})
    for loader in (AutoModelForCausalLM, AutoTokenizer):
        loader.from_pretrained("test/tiny", cache_dir=hf.constants.HF_HUB_CACHE)


def cache_with_include(hub):
    hf.snapshot_download("test/tiny", allow_patterns=["config.json", "model*", "tokenizer*"])


@pytest.mark.parametrize("cache", [cache_with_transformers, cache_with_include])
def test_what_another_program_cached_starts_without_the_hub(hub, cache, capsys):
    cache(hub)
    hub.asked.clear()
    assert opened().tensors and listed(capsys) == [("test/tiny", "main")]
    assert hub.asked == []


def test_small_files_that_were_left_out_come_from_the_cached_commit(hub, caplog):
    hub.upload(hub.files | {"generation_config.json": b'{"top_k": 7}'})
    cache_with_include(hub)
    hub.upload(hub.files | {"generation_config.json": b'{"top_k": 9}'})
    hub.fault = lambda *_: 503
    assert opened().files.generation == {}
    assert "starts without generation_config.json" in caplog.text
    hub.fault = lambda *_: None
    assert opened().files.generation == {"top_k": 7}


def test_only_pull_takes_a_newer_upload_and_if_it_fails_the_old_one_stays(hub, capsys):
    old = opened()
    upload_other_weights(hub)
    hub.asked.clear()
    assert opened().path == old.path and hub.asked == []
    hub.fault = lambda method, path: 500 if method == "HEAD" and path.endswith(SHARD) else None
    with pytest.raises(LoadError, match=r"could not be downloaded .*500"):
        pull("test/tiny", None)
    assert opened().path == old.path == hf_folder()
    hub.fault = lambda *_: None
    hub.sent.clear()
    pull("test/tiny", None)
    assert {name for name, _, length in hub.sent if length == len(hub.files[name])} == {SHARD}
    assert opened().path.name == hub.main == hf_folder().name
    assert opened().fingerprint() != old.fingerprint()
    assert opened(revision=old.path.name).fingerprint() == old.fingerprint()
    assert listed(capsys) == [("test/tiny", "main"), ("test/tiny", old.path.name)]
    pull("test/tiny", None)
    assert "the same weights as before" in capsys.readouterr().err


def hf_folder():
    """Return the snapshot in which the hub's own client finds the model."""
    return Path(hf.try_to_load_from_cache("test/tiny", "config.json")).parent


def test_the_weights_are_found_after_another_program_read_a_newer_config(hub):
    old = opened()
    upload_other_weights(hub)
    hf.hf_hub_download("test/tiny", "config.json")
    hub.asked.clear()
    assert opened().path == old.path and hub.asked == []


def test_a_pinned_commit_does_not_stand_for_main(hub):
    pinned = opened(revision=hub.main)
    upload_other_weights(hub)
    assert opened().path.name == hub.main != pinned.path.name
    with pytest.raises(LoadError, match="has no revision 'absent'"):
        opened(revision="absent")


def test_an_upload_that_cannot_be_served_is_not_pulled(hub):
    old = opened()
    files = hub.files
    hub.upload(files | {SHARD: save({})})
    with pytest.raises(LoadError, match="is missing"):
        pull("test/tiny", None)
    hub.upload(files | {"tokenizer.json": b'{"cut'})
    with pytest.raises(EngineError, match="cannot read the tokenizer"):
        pull("test/tiny", None)
    assert opened().path == old.path


def test_a_file_managers_own_files_hide_no_model(hub, capsys):
    old = opened()
    for name in (".DS_Store", "Thumbs.db"):
        (old.path.parents[1] / "refs" / name).write_bytes(b"\0\xff\xfe")
    assert opened().path == old.path and listed(capsys) == [("test/tiny", "main")]


@pytest.mark.parametrize(
    ("last_request", "answer"),
    [("tiny$", 503), ("tiny$", None), ("/tree/", None), (SHARD, 503)],
    ids=["the commit", "its files", "a hash", "the weights"],
)
def test_a_hub_that_never_answers_meets_a_deadline(hub, monkeypatch, last_request, answer):
    def fall_silent(_, path):
        if not re.search(last_request, path):
            return None
        # Only now, so that a busy machine does not miss the deadline of an earlier request.
        monkeypatch.setattr(hf.constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
        monkeypatch.setattr(hf.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
        hub.fault = lambda *_: "silence"
        return answer

    hub.fault = fall_silent
    with pytest.raises(LoadError, match=r"(did not answer|timed out).*Check the network"):
        planned("test/tiny")


@pytest.mark.parametrize(
    ("fault", "method", "ending"),
    [(503, "GET", SHARD), (503, "HEAD", SHARD), (429, "GET", "tiny$"), (502, "GET", "config.json")],
)
def test_one_failed_request_is_tried_again(hub, fault, method, ending):
    remaining = hub.fail_once(fault, method, ending)
    assert (opened().path / SHARD).read_bytes() == hub.files[SHARD] and not remaining


def test_a_cut_answer_is_resumed_even_where_ranges_are_ignored(hub):
    size = len(hub.files[SHARD])
    hub.fail_once("cut", "GET", SHARD)
    opened()
    assert [first for name, first, _ in hub.sent if name == SHARD] == [0, size // 2]
    upload_other_weights(hub)
    checkpoint = Locator(asks_hub="always").checkpoint("test/tiny")
    hub.fault = lambda *_: "no ranges"
    checkpoint.preview()
    faults = ["cut"]
    hub.fault = lambda method, _: faults.pop() if faults and method == "GET" else "no ranges"
    checkpoint.open()
    assert (checkpoint.path / SHARD).read_bytes() == hub.files[SHARD]


@pytest.mark.parametrize("kind", ["GGUF", "NVFP4"])
def test_the_headers_give_the_very_plan_of_the_files(hub, ggufs, tmp_path, monkeypatch, kind):
    folder = ggufs if kind == "GGUF" else write_modelopt(tmp_path)[0]
    tag = ":Q4_0" if kind == "GGUF" else ""
    hub.upload(files_in(folder))
    monkeypatch.setattr("model.checkpoint.gguf.header._FIRST_REQUEST_BYTES", 50)
    plan = planned(f"{folder}{tag}")
    needed = Footprint(plan).needed_bytes
    monkeypatch.setattr(hardware, "free_bytes", lambda _: needed - 1)
    with pytest.raises(LoadError, match="not enough memory"):
        planned(f"test/tiny{tag}")
    assert 0 < sum(length for *_, length in hub.sent) < len(hub.files[hub.sent[0][0]]) / 4
    monkeypatch.setattr(hardware, "free_bytes", lambda _: needed)
    assert planned(f"test/tiny{tag}") == plan


def test_a_refusal_names_the_largest_file_that_fits(hub, ggufs, tmp_path, monkeypatch):
    hub.upload(files_in(ggufs) | {"imatrix.gguf": b"no model"})
    monkeypatch.setattr("model.runtime.plan.native_library", lambda: None)  # as under `planned`
    needed = Footprint(planned(f"{ggufs}:Q5_0")).needed_bytes
    monkeypatch.setattr(hardware, "free_bytes", lambda _: needed)
    with pytest.raises(LoadError, match=r"run: unmask serve --model test/tiny:Q5_0 --device cpu$"):
        planned("test/tiny:Q8_0")
    assert not list((tmp_path / "hub").rglob("*.gguf"))
    with pytest.raises(LoadError, match=rf"--model {ggufs}/m-Q5_0.gguf --device cpu$"):
        planned(ggufs / "m-Q8_0.gguf")
    assert Footprint(planned("test/tiny:Q5_0")).needed_bytes == needed
    opened("test/tiny:Q8_0")
    hub.asked.clear()
    with pytest.raises(LoadError, match="--model test/tiny:Q5_0"):
        planned("test/tiny:Q8_0")
    assert hub.asked == []


def test_a_drafter_that_cannot_fit_is_refused_before_its_target_is_downloaded(
    hub, tmp_path, monkeypatch
):
    hub.upload(files_in(QWEN))
    needed = Footprint(planned(QWEN)).needed_bytes
    monkeypatch.setattr(hardware, "free_bytes", lambda _: needed)
    options = EngineOptions(model="test/tiny", draft=RANDOM_LLADA, device="cpu", kernels="torch")
    with pytest.raises(LoadError, match=r"not enough memory.*--draft ngram"):
        Startup(options, None, lambda _: None, Heartbeat()).load()
    assert not list((tmp_path / "hub").rglob("*.safetensors"))


def test_a_gguf_download_shows_its_progress_and_pull_resumes_it(hub, tmp_path):
    write_gguf(RANDOM_LLADA, tmp_path / "m-Q8_0.gguf", {"": "Q8_0"}, split_max_tensors=20)
    files = {f"Q8_0/{file.name}": file.read_bytes() for file in sorted(tmp_path.glob("*.gguf"))}
    last = list(files)[-1]
    files[last] += bytes(2**25)
    hub.upload(files | {"m-Q4_K_M.gguf": b"another", "README.md": b""})
    with Server("--model", "test/tiny:Q8_0", env=hub.env, ready=False) as server:
        progress = r"downloading test/tiny: 1\d\.\d\d of 3\d\.\d\d MB \(\d\d%\)"
        wait_for(lambda: re.fullmatch(progress, server.health()["error"]))
        refusal = requests.post(f"{server.url}/generate", json=REQUEST)
        assert refusal.status_code == 503 and re.search(progress, refusal.text)
        server.process.send_signal(signal.SIGINT)
        server.process.wait(20)
    assert {name for name, *_ in hub.sent} == files.keys()
    hub.sent.clear()
    hub.goes_on.set()

    def run(*arguments):
        options = {"env": environment(**hub.env), "capture_output": True, "text": True}
        return subprocess.run([*RUN, *arguments], check=True, **options)

    assert "run: unmask serve --model hf.co/" in run("pull", "hf.co/test/tiny:q8_0").stderr
    assert hub.sent[-1][0] == last and hub.sent[-1][1] >= 10**7
    assert not list(tmp_path.rglob("*.incomplete"))
    hub.asked.clear()
    assert [line.split() for line in run("list").stdout.splitlines()] == [
        ["MODEL", "REVISION", "FAMILY", "FORMAT", "SIZE"],
        ["test/tiny:Q8_0", "main", "LLaDA", "q8", "33.8", "MB"],
    ]
    assert opened("test/tiny:Q8_0").tensors and hub.asked == []


def test_list_leaves_out_what_cannot_be_served(hub, capsys):
    assert listed(capsys) == []
    hf.snapshot_download("test/tiny", ignore_patterns=SHARD)
    assert listed(capsys) == []
    hub.upload(hub.files | {"config.json": b'{"architectures": ["GPT2LMHeadModel"]}'})
    hf.snapshot_download("test/tiny")
    assert listed(capsys) == []


def test_what_has_no_room_is_not_fetched_and_what_arrives_damaged_is_not_kept(hub, tmp_path):
    checkpoint = Locator().checkpoint("test/tiny")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=999))
        with pytest.raises(LoadError, match="HF_HOME="):
            checkpoint.open()
    assert hub.sent == []
    hub.fail_once("corrupt", "GET", SHARD)
    with pytest.raises(LoadError, match="arrived damaged"):
        checkpoint.open()
    assert not list(tmp_path.rglob("*.incomplete"))
    assert (opened().path / SHARD).read_bytes() == hub.files[SHARD]


@pytest.mark.parametrize(
    ("files", "source", "message"),
    [
        ({}, "test/absent", "nor a model on the hub"),
        ({SHARD: b"version https://git-lfs"}, "test/tiny", f"{SHARD} in test/tiny is damaged"),
        ({"m-Q8_0.gguf": b"GGUF\3\0\0\0"}, "test/tiny:Q8_0", "damaged.*Choose another file"),
        ({"m-00001-of-00002.gguf": b""}, "test/tiny:m", "m-00001-of-00002.gguf"),
        ({}, "test/tiny:Q8_0", "has no GGUF file"),
    ],
)
def test_a_model_that_cannot_be_fetched_says_why(hub, files, source, message):
    hub.upload(hub.files | files)
    with pytest.raises(LoadError, match=message):
        planned(source)


def test_without_a_network_the_server_says_so(hub):
    hub.go_offline()
    with Server("--model", "test/absent", env=hub.env, ready=False) as server:
        wait_for(lambda: server.health()["status"] == "failed")
        assert "Check the network" in server.health()["error"]
        assert "Traceback" not in server.log


@pytest.mark.parametrize("prefix", ["hf.co/", "https://hf.co/", "https://huggingface.co/"])
def test_a_model_may_be_named_by_its_address(hub, prefix):
    assert opened(prefix + "test/tiny").tensors
