"""Each family against its published code, or against transformers."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from engine import InvalidRequest, LLMEngine, SamplingParams
from engine.params.resolution import resolve
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from engine.worker.speculation.controller import FixedController
from model.backends.torch.backend import TorchBackend
from model.checkpoint.files import Checkpoint
from model.checkpoint.stored import Stored
from model.errors import LoadError
from model.networks import NETWORKS
from model.runtime import loader
from model.runtime.plan import Plan
from model.spans import Grid, Span
from tests.support.fixtures import CONFIGS, DEMO, FIXTURES, MASK, goldens, variant
from tests.support.models import error, load_runner, sample
from tests.support.server import Server, ask, has_torch
from tests.support.worker import Loop, decode, job

SMALL = {"vocab_size": 799, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
LONG_ROPE = {"factor": 4.0, "original_max_position_embeddings": 32}


def save_random(folder, kind, config):
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():  # so that biases and norms matter
            weight.normal_(1 if "norm" in name.lower() and "bias" not in name else 0, 0.15)
    model.save_pretrained(folder)
    for file in DEMO.glob("tokenizer*"):
        shutil.copy(file, folder)
    return model


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("name", ["random-dream", "random-llada-moe", "random-llada2"])
def test_logits_match_the_published_model(name, eager):
    golden = load_file(FIXTURES / f"{name}.safetensors")
    ids = golden["input_ids"].flatten().tolist()
    grid = Grid(8) if "llada2" in name else None
    span = Span(ids, 0, range(len(ids)), grid=grid)
    logits = load_runner(FIXTURES / name, eager=eager).logits([span])
    torch.testing.assert_close(logits, golden["logits"].view_as(logits), atol=1e-4, rtol=0)


def test_dream_gives_the_published_tokens_and_has_its_authors_defaults(threads):
    with Server("--model", FIXTURES / "random-dream", "--device", "cpu") as server:
        cases = goldens("dream")
        replies = threads.map(lambda case: server.generate(**case["request"]), cases)
        assert [reply["token_ids"] for reply in replies] == [case["canvas"] for case in cases]

        def settings(**fields):
            params = server.generate(prompt="hi", max_tokens=32, **fields)["params"]
            return params["remasking"], params["temperature"], params["top_p"]

        assert settings() == ("entropy", 0.1, 0.9)
        assert settings(threshold=0.9) == settings(open_ended=True) == ("low_confidence", 0, 1)
        assert settings(open_ended=True, remasking="margin") == ("margin", 0.1, 0.9)
        assert (
            server.post({"prompt": "hi", "threshold": 0.9, "remasking": "margin"}).status_code
            == 400
        )
        assert [p.pid for p in server.family() if has_torch(p)] == [server.health()["worker_pid"]]


def test_llada2_gives_the_published_tokens(threads):
    with Server("--model", FIXTURES / "random-llada2", "--device", "cpu") as server:
        cases = goldens("llada2")
        replies = threads.map(lambda case: server.generate(**case["request"]), cases)
        assert [reply["token_ids"] for reply in replies] == [case["canvas"] for case in cases]
        *appends, final = server.stream(cases[0]["request"] | {"stream_mode": "block_append"})
        assert (
            [t for event in appends for t in event["token_ids"]]
            == final["token_ids"]
            == cases[0]["canvas"]
        )
        assert server.generate(prompt="hi", max_tokens=32)["params"]["threshold"] == 0.95
        assert "does not apply to LLaDA2" in server.post({"prompt": "hi", "suffix_window": 8}).text


@pytest.mark.parametrize("name", ["dream", "llada2"])
def test_speculation_keeps_the_goldens(name):
    runner = load_runner(FIXTURES / f"random-{name}")
    cases = goldens(name)
    requests = [{k: v for k, v in case["request"].items() if k != "ignore_eos"} for case in cases]
    loop = Loop(runner, controller=FixedController(3))
    for key, request in enumerate(requests):
        loop.add(job(**request, key=key, length=200 if name == "llada2" else None))
    for key, case in enumerate(cases):
        assert loop.run().canvases[key][: len(case["canvas"])] == case["canvas"]


@pytest.mark.parametrize("cache", ["none", "prefix", "dual"])
@pytest.mark.parametrize("steps", [1, 2, 3, 8])
def test_a_shifted_model_fills_a_block_in_its_steps(cache, steps):
    runner = load_runner(FIXTURES / "random-dream")
    loop = Loop(runner, [job([9, 8], 16, 8, 2 * steps, cache=cache, remasking="entropy")]).run()
    assert loop.nfe[0] == 2 * steps and min(loop.canvases[0]) >= 0


def test_uncached_dream_reads_the_row_before_each_position():
    runner = load_runner(FIXTURES / "random-dream")
    prompt = [9, 8, 7]
    logits = runner.logits([Span(prompt + [MASK] * 4, 0, range(7))])
    assert decode(runner, job(prompt, 4, 4, 1, cache="none")) == logits[2:6].argmax(-1).tolist()


def test_tempered_measures_come_after_temperature_and_filters():
    logits = torch.tensor([[2.0, 1.0, 0.0, -9.0]])
    kept = (torch.tensor([2.0, 1.0]) / 0.5).softmax(0)
    sampling = {"temperature": 0.5, "top_k": 2, "tempered": True}
    (by_margin,), (by_entropy,) = (
        sample(logits, uncertainty=s, **sampling) for s in ("margin", "entropy")
    )
    assert by_margin.confidence == pytest.approx(kept[by_margin.token].item())
    assert by_margin.uncertainty == pytest.approx((kept[1] - kept[0]).item())
    assert by_entropy.uncertainty == pytest.approx(-(kept * kept.log()).sum().item())


def test_dreams_tokenizer_loads_without_its_class():
    tokenizer = Tokenizer(FIXTURES / "random-dream", MASK)
    for case in goldens("random-dream-tokenizer"):
        params = resolve(SamplingParams(prompt=case["text"], raw=True), {})
        assert list(Prompter(tokenizer).encode(*params).ids) == case["token_ids"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
        (
            "Llama",
            {
                "rope_parameters": {
                    "rope_type": "llama3",
                    "low_freq_factor": 1.0,
                    "high_freq_factor": 4.0,
                }
                | LONG_ROPE
            },
        ),
        ("Qwen2", {}),
        ("Qwen3", {"head_dim": 32}),
        ("Qwen3", {"head_dim": 32, "rope_parameters": {"rope_type": "yarn"} | LONG_ROPE}),
    ],
    ids=str,
)
def test_decoders_match_transformers_under_every_mask(tmp_path, name, changes):
    config = getattr(transformers, f"{name}Config")(
        **SMALL,
        num_key_value_heads=2,
        max_position_embeddings=128,
        **json.loads(json.dumps(changes)),
    )
    theirs = save_random(tmp_path, getattr(transformers, f"{name}ForCausalLM"), config)
    ids = torch.randint(6, 799, (1, 100))
    for runner in (load_runner(tmp_path), load_runner(tmp_path, eager=True)):
        for grid in (None, Grid(1), Grid(4), Grid(8, 3)):
            blocks = (torch.arange(100) + grid.offset) // grid.size if grid else torch.zeros(100)
            mask = torch.zeros(1, 1, 100, 100).masked_fill(blocks > blocks[:, None], -torch.inf)
            expected = theirs(ids, attention_mask=mask).logits[0].detach()
            ours = runner.logits([Span(ids[0].tolist(), 0, range(100), grid=grid)])
            torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_a_causal_model_generates_as_transformers_does_and_refuses_diffusion_fields(tmp_path):
    folder = variant(tmp_path, "random-qwen3")
    advice = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": [1, 4]}
    (folder / "generation_config.json").write_text(json.dumps(advice))
    theirs = transformers.Qwen3ForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = list(range(10, 40))
    expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=37, do_sample=False)[
        0, 30:
    ].tolist()
    with LLMEngine(folder, device="cpu") as engine:
        assert ask(engine, prompt=prompt, max_tokens=37, temperature=0).full_token_ids == expected
        sampled = ask(engine, prompt=prompt, max_tokens=5, stream=True)
        assert (sampled.params["temperature"], sampled.params["top_k"], sampled.cached_tokens) == (
            0.6,
            20,
            29,
        )
        assert ask(engine, prompt=prompt, **sampled.params).token_ids == sampled.token_ids
        assert (
            ask(engine, prompt=prompt, open_ended=True, max_tokens=3).usage["completion_tokens"]
            == 3
        )
        for name, value in {
            "steps": 4,
            "block_length": 4,
            "threshold": 0.9,
            "cache": "dual",
        }.items():
            with pytest.raises(InvalidRequest, match=f"{name} does not apply to Qwen3"):
                ask(engine, prompt="hi", **{name: value})


@pytest.mark.parametrize("name", ["ModernBert", "Roberta"])
def test_a_masked_lm_predicts_as_transformers_does_alone_and_in_a_batch(tmp_path, name):
    tokens = {"mask_token_id": MASK} | (
        {"cls_token_id": 0, "sep_token_id": 1} if name == "ModernBert" else {}
    )
    config = getattr(transformers, f"{name}Config")(**SMALL, **tokens, max_position_embeddings=66)
    theirs = save_random(tmp_path, getattr(transformers, f"{name}ForMaskedLM"), config)
    with LLMEngine(tmp_path, device="cpu") as engine:
        longest = engine.health()["context_length"] - 4
        prompts = [list(range(10, 10 + length)) for length in (3, longest, 20)]
        fields = {"max_tokens": 4, "block_length": 4, "steps": 1, "ignore_eos": True}
        requests = [
            engine.submit_request(None, SamplingParams(prompt=p, **fields)) for p in prompts
        ]
        for prompt, request in zip(prompts, requests, strict=True):
            logits = theirs(torch.tensor([prompt + [MASK] * 4])).logits[0, -4:]
            assert (
                request.result(60).token_ids
                == logits.index_fill(1, torch.tensor(MASK), -99).argmax(-1).tolist()
            )
        with pytest.raises(InvalidRequest, match="cache must be none"):
            ask(engine, prompt="hi", cache="dual", **fields)


def test_only_the_chosen_experts_run():
    runner = load_runner(FIXTURES / "random-llada2", kernels="torch")
    ran = []
    down = runner.network.layers[1].mlp.down
    down[:] = [lambda x, expert=expert: ran.append(len(x)) or expert(x) for expert in down]
    runner.run([Span([9], 0, [0])])
    assert ran == [1, 1, 1]  # of 16


@pytest.mark.parametrize("name", ["random-dream", "random-qwen3"])
def test_other_dense_decoders_quantize(name):
    spans = [Span(list(range(20, 60)), 0, range(40))]
    exact, ours = (load_runner(FIXTURES / name, quantize=q).logits(spans) for q in ("none", "int8"))
    assert 0 < error(ours, exact) < 0.2


def test_the_name_or_a_flag_tells_mdlm_from_bd3lm(tmp_path):
    folder = variant(tmp_path, "random-qwen3", architectures=["A2DQwen3LMHeadModel"])
    for name, attention in (
        ("dllm-hub/Qwen3-mdlm-v0.1", "full"),
        ("dllm-hub/Qwen3-bd3lm-v0.1", "block"),
    ):
        for family in (
            Checkpoint(folder, names=[name]).family,
            Checkpoint(folder, attention=attention).family,
        ):
            assert (family.attention, family.pads_left) == (attention, attention == "block")
            assert family.template_options == {"enable_thinking": False}
    with pytest.raises(LoadError, match="Add --attention"):
        Checkpoint(folder)
    with pytest.raises(LoadError, match="Leave out --attention"):
        Checkpoint(DEMO, attention="block")


@pytest.mark.parametrize(
    ("name", "config", "block"),
    [
        ("SDAR-4B-Chat", {}, 4),
        ("SDAR-4B-Chat-b32", {}, 32),
        ("runs/SDAR-4B-Chat-b32/checkpoint-500", {}, 32),
        ("checkpoint-500", {"_name_or_path": "JetLM/SDAR-1.7B-Chat-b32"}, 32),
        ("tuned-b8", {"_name_or_path": f"models--SDAR-1.7B-Chat-b32/snapshots/{'a' * 40}"}, 32),
        ("SDAR-4B-Chat-b32", {"_name_or_path": "Qwen/Qwen3-4B"}, 32),
        ("SDAR-4B-Chat-b32", {"block_size": 16}, 16),
    ],
)
def test_sdar_takes_its_block_from_its_config_and_then_its_name(tmp_path, name, config, block):
    folder = variant(tmp_path, "random-qwen3", architectures=["SDARForCausalLM"], **config)
    family = Checkpoint(folder, names=[name]).family
    assert family.defaults["block_length"] == block
    assert ("--default-params" in family.notice) == ("block_size" not in config)


@pytest.mark.parametrize(
    ("source", "changes", "words"),
    [
        ("random-llada2", {"expert_capacity": 48}, "expert_capacity"),
        ("random-llada2", {"expert_capacity": 5}, "delete_token_id"),
        ("random-llada2", {"num_shared_experts": "1"}, "num_shared_experts"),
        ("random-llada2", {"mask_token_id": []}, "mask_token_id"),
        ("random-llada-moe", {"moe_layer_freq": 1}, "moe_layer_freq"),
        ("random-llada2", {"use_qkv_bias": True}, "use_qkv_bias"),
        ("random-llada-moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("random-qwen3", {"architectures": ["WeDLMForCausalLM"]}, "WeDLM.*SDARForCausalLM"),
        (
            "random-qwen3",
            {"rope_scaling": {"type": "dynamic", "factor": 2}},
            'rope_type to "dynamic"',
        ),
        ("random-qwen3", {"use_sliding_window": True}, "use_sliding_window"),
        ("random-qwen3", {"quantization_config": {"bits": 4}}, "quantization config"),
        ("random-dream", {"hidden_act": "gelu"}, "hidden_act"),
    ],
)
def test_what_would_be_silently_wrong_is_refused_by_name(tmp_path, source, changes, words):
    with pytest.raises(LoadError, match=words):
        Checkpoint(variant(tmp_path, source, **changes))


PARAMETERS = {
    "Dream-org--Dream-v0-Base-7B": 7_615_616_512,
    "Efficient-Large-Model--Fast_dLLM_v2_7B": 7_615_616_512,
    "GSAI-ML--LLaDA-8B-Base": 16_031_162_368 // 2,
    "GSAI-ML--LLaDA-8B-Instruct": 16_031_162_368 // 2,
    "JetLM--SDAR-4B-Chat": 8_822_848_512 // 2,
    "JetLM--SDAR-8B-Chat": 8_190_735_360,  # as Qwen3-8B, whose shape it has
}


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the real config files")
def test_every_real_config_builds_with_its_parameter_count():
    for folder in (path for path in CONFIGS.iterdir() if (path / "config.json").exists()):
        checkpoint = Checkpoint(folder)
        meta = torch.device("meta")
        shape = checkpoint.architecture
        backend = TorchBackend(meta, torch.bfloat16)
        tensors = {name: torch.empty(size, device=meta) for name, size in shape.tensors().items()}
        checkpoint.tensors = {
            name: Stored(folder, tuple(each.shape), "F32", lambda a, b, each=each: each[a:b])
            for name, each in tensors.items()
        }
        with meta:
            weights = loader.load_weights(
                checkpoint, Plan(shape, True, meta, torch.bfloat16), backend
            )
        assert len(NETWORKS[shape.network](shape, weights, backend).layers) == shape.layers
        total = sum(tensor.numel() for tensor in tensors.values())
        assert total == shape.sizes.total() == PARAMETERS.get(folder.name, total)


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("random-llada-moe", "num_experts_per_tok"),
        ("random-llada2", "num_experts_per_tok"),
        ("random-llada2", "topk_group"),
    ],
)
def test_choosing_more_experts_than_there_are_is_refused_by_name(tmp_path, source, key):
    with pytest.raises(LoadError, match=f"{key} in config.json is 99, but must be at most"):
        load_runner(variant(tmp_path, source, **{key: 99}))
