"""The gRPC proposer: its wire format, its client, and a target that outlasts its faults."""

import random
import re
import signal
import subprocess
import sys
import threading

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from api.grpc.service import ProposerServer
from engine import RemoteProposer, RemoteProposerError
from engine.proposers import proposer_pb2
from engine.proposers.base import Draft, Proposer
from engine.proposers.remote import PendingProposal
from engine.text.tokenizer import Tokenizer
from engine.worker.speculation import remote as remote_drafter
from engine.worker.speculation.controller import FixedController
from engine.worker.speculation.remote import PipelinedProposer
from model.errors import LoadError
from tests.support.fixtures import DEMO, QWEN, ROOT
from tests.support.models import load_runner
from tests.support.server import RUN, Server, environment, wait_for
from tests.support.worker import Loop, decode, job, random_jobs, start_up

TOKENIZER = Tokenizer(DEMO)
COUNTING = list(TOKENIZER.encode_chat([{"role": "user", "content": "Count from 3 to 20."}]))


@pytest.fixture(scope="module")
def address():
    models = ["--model", "fill=demo", "--model", "next=demo-causal", "--model", "ngram"]
    command = [*RUN, "proposer", *models, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment()) as process:
        try:
            yield process.stdout.readline().strip().partition("grpc://")[2]
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


@pytest.fixture(scope="module")
def target():
    return load_runner(QWEN)


def test_the_generated_code_is_current(tmp_path):
    proto = "engine/proposers/proposer.proto"
    flags = ["-I.", f"--descriptor_set_out={tmp_path / 'set'}", proto]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *flags], cwd=ROOT, check=True)
    (fresh,) = FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file
    for field in (field for message in fresh.message_type for field in message.field):
        field.ClearField("json_name")  # which generated Python leaves out
    assert fresh.SerializeToString() == proposer_pb2.DESCRIPTOR.serialized_pb


def test_a_client_that_knows_only_the_field_numbers_gets_its_block(address):
    request = b"\x0a\x04\x07\x08\x09\x07" + b"\x10\x02" + b"\x18\x01" + b"\x22\x05ngram"
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/kakeya.v1.ProposerService/ProposeBlock")
        assert call(request) == b"\x0a\x02\x08\x09"
        assert re.fullmatch(rb"\x0a.+\x10\x01\x18\x01\x20.+", call(request[:-7]), re.DOTALL)
        check = health_pb2.HealthCheckRequest(service="kakeya.v1.ProposerService")
        assert health_pb2_grpc.HealthStub(channel).Check(check).status == 1
        reflected = ProtoReflectionDescriptorDatabase(channel)
        assert "kakeya.v1.ProposerService" in reflected.get_services()
        assert (
            reflected.FindFileContainingSymbol("kakeya.v1.ProposerService").package == "kakeya.v1"
        )


@pytest.mark.parametrize("model, steps, passes", [("", 4, 4), ("next", 0, 9)])
def test_the_client_gives_blocks_and_keeps_stats(address, model, steps, passes):
    with RemoteProposer(address, model) as remote:
        for _ in range(2):
            proposal = remote.propose_block(COUNTING, 9, 4)
            assert TOKENIZER.decode(proposal.tokens) == "3, 4, 5, 6, 7"
        stats = remote.stats
        assert (stats.total_blocks, stats.total_diffusion_steps) == (2, 2 * steps)
        assert stats.total_forward_passes == 2 * passes and stats.peak_activation_bytes > 0
        for arguments in (([], 1, 1), ([7], 0, 1), ([7], 1, 0)):
            with pytest.raises(ValueError, match="must"):
                remote.propose_block(*arguments)


@pytest.mark.parametrize(
    "model, prefix, size, code, cause",
    [
        ("other", [7], 1, "NOT_FOUND", "served: fill, next, ngram"),
        ("ngram", [7], 257, "INVALID_ARGUMENT", "at most 256"),
        ("fill", [7] * 4090, 8, "INVALID_ARGUMENT", "context"),
        ("next", [799], 1, "INVALID_ARGUMENT", "no token id"),
        ("fill", [], 1, "INVALID_ARGUMENT", "empty"),
        ("fill", [7], 0, "INVALID_ARGUMENT", "block_size"),
    ],
)
def test_bad_calls_get_their_status(address, model, prefix, size, code, cause):
    with (
        RemoteProposer(address, model) as remote,
        pytest.raises(RemoteProposerError, match=cause) as raised,
    ):
        PendingProposal(remote, prefix, size, 1).result()  # past the client's own checks
    assert raised.value.code == code


def test_a_server_drafts_from_it(address, drafted):
    flags = ("--draft", f"grpc://{address}/next", "--draft-length", 5, "--device", "cpu")
    body = {"prompt": "Count from 3 to 30."}
    with Server("--model", "demo-causal", *flags) as server:
        # On a busy machine a draft can be late, and is then done without.
        wait_for(lambda: server.generate(**body)["speculation"]["lookahead_reused"])
        assert server.generate(**body)["token_ids"] == drafted.generate(**body)["token_ids"]
        assert server.metric("unmask_speculation_peak_branches") == 1


def test_a_wrong_id_or_tokenizer_is_refused_at_start_up(address, monkeypatch):
    with pytest.raises(LoadError, match="NOT_FOUND"):
        start_up("demo-causal", f"grpc://{address}/other")
    monkeypatch.setattr(Tokenizer, "fingerprint", lambda _: "another")
    with pytest.raises(LoadError, match="tokenizer is not the target's"):
        start_up("demo-causal", f"grpc://{address}")


def test_a_port_in_use_is_an_error(address):
    flags = ["proposer", "--model", "ngram", "--port", address.rpartition(":")[2]]
    result = subprocess.run([*RUN, *flags], capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and "may be in use" in result.stderr


class Scripted(Proposer):
    """Knows the replies, until it is given another mood."""

    def __init__(self, texts):
        self.texts = texts
        self.mood = "right"
        self.released = threading.Event()
        self.start(0)

    def start(self, port):
        self.server = ProposerServer("127.0.0.1", port, 256)
        self.server.serve({"scripted": self})

    def propose(self, requests):
        prefix = requests[0].tokens
        size = requests[0].length
        if self.mood == "slow":
            self.released.wait()
        if self.mood == "refusing":
            raise ValueError("too long")
        known = next((t[len(prefix) :] for t in self.texts if t[: len(prefix)] == prefix), [])
        tokens = {"garbage": [9, 2**32 - 1] * size, "wrong": [9] * size}.get(self.mood, known)
        return [Draft([*tokens, *[9] * size][: size - (self.mood == "short")] or [9, 9])]

    def __enter__(self):
        self.remote = RemoteProposer(self.server.address)
        return self

    def __exit__(self, *_):
        self.released.set()
        self.remote.close()
        self.server.stop()


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(remote_drafter, "MIN_TIMEOUT", 5)


@pytest.mark.parametrize("lookahead", [False, True])
@pytest.mark.parametrize("mood", ["right", "wrong", "garbage", "short", "refusing"])
def test_no_answer_and_no_lookahead_changes_a_token(target, patient, lookahead, mood):
    jobs = random_jobs(random.Random(1))
    alone = {each.key: decode(target, each) for each in jobs}
    with Scripted([[*each.prompt, *alone[each.key]] for each in jobs]) as proposer:
        proposer.mood, pipelined = mood, PipelinedProposer(proposer.remote, 1, lookahead)
        loop = Loop(target, jobs, controller=FixedController(4), proposer=pipelined).run()
    assert loop.canvases == alone and pipelined.branches == 0
    reused = sum(each.lookahead_reused for rounds in loop.rounds.values() for each in rounds)
    assert bool(reused) == (lookahead and mood == "right")
    if lookahead and mood == "wrong":  # it gives up after four branches
        assert max(sum(r.lookahead_dropped > 0 for r in rs) for rs in loop.rounds.values()) == 4


@pytest.mark.parametrize("fault", ["slow", "dead", "short"])
def test_decoding_goes_on_through_a_fault_and_drafts_again_after_it(target, fault, caplog):
    request = job([9, 8, 7], 60, 1)
    alone = decode(target, request)

    def accepted():
        loop = Loop(target, [request], controller=FixedController(4), proposer=pipelined).run()
        assert loop.canvases[0] == alone
        return sum(each.accepted for each in loop.rounds[0])

    with Scripted([[9, 8, 7, *alone]]) as proposer:
        pipelined = PipelinedProposer(proposer.remote, 1, True)
        address = proposer.server.address
        wait_for(accepted)
        proposer.mood = fault
        if fault == "dead":
            proposer.server.stop()
        caplog.clear()
        assert [accepted(), accepted()] == [0, 0] and caplog.text.count("without drafts") <= 1
        proposer.mood = "right"
        if fault == "dead":
            proposer.start(int(address.rpartition(":")[2]))
        wait_for(accepted)


def test_a_long_proposal_blocks_no_other_call(threads):
    with Scripted([]) as proposer:
        proposer.mood = "slow"
        slow = threads.submit(proposer.remote.propose_block, [7], 2, 1)
        with RemoteProposer(proposer.server.address, timeout_s=0.3) as hasty:
            with pytest.raises(RemoteProposerError, match="DEADLINE_EXCEEDED"):
                hasty.propose_block([7], 2, 1)
        proposer.mood = "right"
        assert proposer.remote.propose_block([7], 2, 1).tokens == [9, 9] and not slow.done()
        proposer.released.set()
        assert slow.result().tokens == [9, 9]
