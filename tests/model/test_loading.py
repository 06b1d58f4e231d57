"""Checkpoints that load, and the message for each that does not."""

import hashlib
import json
import math
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from model.checkpoint import hub
from model.checkpoint.files import Checkpoint
from model.errors import LoadError
from model.runtime import hardware
from model.runtime.plan import Plan, make_plan
from model.spans import Span
from tests.support.fixtures import CONFIGS, DEMO, EIGHT_B, RANDOM_LLADA, ROOT, edit_config
from tests.support.models import load_runner
from tests.support.server import Server, wait_for
from tests.support.worker import start_up

HEAD = "model.transformer.ff_out.weight"
SPANS = [Span(list(range(10, 30)), 0, wanted=range(20))]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RANDOM_LLADA, tmp_path / "model")


def edit_tensors(folder, changes):
    tensors = load_file(RANDOM_LLADA / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")


def shard(folder):
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    files = {name: f"model-{n % 3}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the real LLaDA config files")
@pytest.mark.parametrize("name", ["Instruct", "Base"])
def test_the_real_index_is_used_whole(name):
    index = CONFIGS / "GSAI-ML--LLaDA-8B-Instruct" / "model.safetensors.index.json"
    index = json.loads(index.read_text())
    tensors = Checkpoint(CONFIGS / f"GSAI-ML--LLaDA-8B-{name}").architecture.tensors()
    assert set(tensors) == set(index["weight_map"])
    assert 2 * sum(map(math.prod, tensors.values())) == index["metadata"]["total_size"]


def test_shards_and_a_config_saved_on_windows_give_the_same_logits(folder):
    shard(folder)
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    torch.testing.assert_close(
        load_runner(folder).logits(SPANS),
        load_runner(RANDOM_LLADA).logits(SPANS),
        atol=1e-4,
        rtol=0,
    )


def test_tied_weights_use_the_embedding_as_the_head(folder):
    embedding = load_file(RANDOM_LLADA / "model.safetensors")["model.transformer.wte.weight"]
    edit_tensors(folder, {HEAD: embedding.clone()})
    untied = load_runner(folder).logits(SPANS)
    edit_tensors(folder, {HEAD: None})
    edit_config(folder, weight_tying=True)
    torch.testing.assert_close(load_runner(folder).logits(SPANS), untied, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_tied_table_is_held_once(folder, kernels):
    edit_tensors(folder, {HEAD: None})
    edit_config(folder, weight_tying=True)
    network = load_runner(folder, kernels=kernels).network
    assert network.embedding.rows.__self__ is network.head


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"alibi": True}, "sets alibi to true"),
        ({"include_qkv_bias": True}, "sets include_qkv_bias to true"),
        ({"block_type": "sequential"}, 'sets block_type to "sequential"'),
        ({"rope_scaling": {"factor": 2}}, "sets rope_scaling"),
        ({"architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel'.*not supported.*LLaDAModelLM"),
        ({"d_model": None}, "d_model in config.json is missing"),
        ({"n_kv_heads": 3}, "n_kv_heads in config.json is 3"),
        ({"mask_token_id": 799}, "mask_token_id in config.json is 799"),
        ({"mlp_hidden_size": 64}, r"ff_proj.weight .* has the shape \[96, 64\]"),
        ({"n_layers": 2}, "no use for the tensor model.transformer.blocks.2"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(LoadError, match=message):
        load_runner(folder)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [(None, "is missing"), (torch.zeros(799, 64, dtype=torch.int8), "stored as I8")],
)
def test_a_bad_tensor_is_named(folder, tensor, message):
    edit_tensors(folder, {HEAD: tensor})
    with pytest.raises(LoadError, match=f"{HEAD}.* {message}"):
        load_runner(folder)


@pytest.mark.parametrize("kept", [0, 100, -1])
@pytest.mark.parametrize(
    "name", ["model-1.safetensors", "config.json", "model.safetensors.index.json"]
)
def test_a_truncated_file_is_named(folder, name, kept):
    shard(folder)
    (folder / name).write_bytes((folder / name).read_bytes().rstrip()[:kept])
    with pytest.raises(LoadError, match=f"{name} is .*download it again"):
        load_runner(folder)


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match=r"has no model\.safetensors"):
        load_runner(folder)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("./nowhere", "does not exist"),
        (str(DEMO / "config.json"), "is a file"),
        (str(ROOT), "config.json"),
    ],
)
def test_a_path_that_is_no_checkpoint_is_explained(source, message):
    with pytest.raises(LoadError, match=message):
        Checkpoint.locate(source)


@pytest.mark.parametrize(
    ("gigabytes", "way_out"),
    [
        (20, "big --device cpu$"),
        (12, "--quantize int8"),
        (8, "--quantize int4"),
        (2, "--model demo"),
    ],
)
def test_too_little_memory_gives_a_command_that_fits(folder, monkeypatch, gigabytes, way_out):
    edit_config(folder, **EIGHT_B)
    monkeypatch.setattr(hardware, "free_bytes", lambda device: gigabytes * 10**9)
    with pytest.raises(
        LoadError, match=f"needs 32.6 GB.* {gigabytes}.0 GB free.*unmask serve .*{way_out}"
    ):
        make_plan(
            "big",
            Plan(Checkpoint(folder).architecture, True, torch.device("cpu"), eager=True),
            "float32",
        )


def test_memory_that_goes_after_the_plan_is_a_load_error(monkeypatch):
    monkeypatch.setattr("engine.worker.source.KVCache", lambda *_: torch.empty(2**50))
    with pytest.raises(LoadError, match="ran out of memory after the plan"):
        start_up("demo", None)


def test_too_little_disk_stops_a_download_before_it_begins(folder, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    with pytest.raises(LoadError, match=r"16\.0 GB of disk.*HF_HOME="):
        hub.download_weights("some/model", folder, ["model.safetensors"], 16 * 10**9)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_card_that_torch_cannot_use_is_an_error_not_a_reason_for_the_demo(monkeypatch, caplog):
    with pytest.raises(LoadError, match=r"the GPU cannot be used: .*--device cpu"):
        hardware.choose_device("cuda:0")
    monkeypatch.setattr(hardware, "_has_nvidia_card", lambda: True)
    with pytest.raises(LoadError, match="the GPU cannot be used"):
        hardware.choose_device("auto", insist_on_gpu=True)
    assert hardware.choose_device("auto").type == "cpu"
    assert "Running on the CPU" in caplog.text


def test_a_driver_that_is_too_old_is_named_with_the_one_that_is_needed(monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "ones", fail)
    with pytest.raises(LoadError, match=r"too old .*driver 580 or later.*sm_75"):
        hardware.choose_device("cuda")


class Hub(BaseHTTPRequestHandler):
    """As much of the hub's protocol as a download of the one model `test/tiny` needs."""

    commit = "a" * 40

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        self.server.asked.append(path)
        status, headers = 200, {"X-Repo-Commit": self.commit}
        if "test/tiny" not in path:
            status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b"{}"
        elif "/resolve/" in path:
            body = files[path.rpartition("/")[2]]
            headers["ETag"] = hashlib.sha1(body).hexdigest()
        elif "/tree/" in path:
            tree = [
                {
                    "type": "file",
                    "path": name,
                    "size": len(data),
                    "oid": hashlib.sha1(data).hexdigest(),
                }
                for name, data in files.items()
            ]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps(
                {"id": "test/tiny", "sha": self.commit, "siblings": siblings}
            ).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def local_hub(folder, tmp_path):
    shard(folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        server.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        server.files |= {"modeling_llada.py": b"raise SystemExit", "pytorch_model.bin": b"pickle"}
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
        }
        server.env |= {
            "HF_HOME": str(tmp_path),
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_ETAG_TIMEOUT": "5",
        }
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def go_offline(local_hub):
    local_hub.shutdown()
    local_hub.server_close()


def test_a_hub_model_downloads_once_and_then_needs_no_network(local_hub):
    request = {"prompt": "hi", "max_tokens": 32, "ignore_eos": True}
    with Server("--model", "test/tiny", env=local_hub.env) as server:
        first = server.generate(**request)
        assert first["model"] == "test/tiny" and "downloading" in server.log
        assert not [path for path in local_hub.asked if path.endswith((".py", ".bin"))]
        local_hub.asked.clear()
        psutil.Process(pid := server.health()["worker_pid"]).kill()
        wait_for(lambda: server.health()["worker_pid"] not in (pid, None))
        assert server.generate(**request)["token_ids"] == first["token_ids"]
        assert local_hub.asked == []
    go_offline(local_hub)
    with Server("--model", "test/tiny", env=local_hub.env) as server:
        assert server.generate(**request)["token_ids"] == first["token_ids"]


@pytest.mark.parametrize(
    ("online", "message"), [(True, "nor a model on the hub"), (False, "Check the network")]
)
def test_a_model_that_cannot_be_fetched_says_why(local_hub, online, message):
    if not online:
        go_offline(local_hub)
    with Server("--model", "test/absent", env=local_hub.env, ready=False) as server:
        wait_for(lambda: server.health()["status"] == "failed")
        assert message in server.health()["error"]
        assert "Traceback" not in server.log
