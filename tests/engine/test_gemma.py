"""DiffusionGemma against transformers, on random weights and on a tiny trained model."""

import json
import random
import re
import shutil
from itertools import pairwise

import jsonschema
import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

from engine.text.tokenizer import Tokenizer
from engine.worker.methods.renoising import Renoise
from model.checkpoint.files import Checkpoint
from model.demo import tasks
from model.errors import LoadError
from model.spans import PREFILL_CHUNK
from tests.support.fixtures import CONFIGS, FIXTURES, GEMMA, edit_config, real_shape
from tests.support.interpreter import DEVICE, KERNELS, needs_triton
from tests.support.models import error, load_runner, static_output, two_steps
from tests.support.server import Server
from tests.support.worker import Loop, job

RANDOM = FIXTURES / "random-diffusion-gemma"
GOLDEN = FIXTURES / "random-diffusion-gemma.safetensors"
SAMPLER = {
    "max_denoising_steps": 48, "entropy_bound": 0.1, "t_min": 0.4, "t_max": 0.8,
    "stability_threshold": 1, "confidence_threshold": 0.005, "temperature": 1.0,
}  # fmt: skip
REVERSE, REVERSED = "Reverse: apple moon tree sun", "sun tree moon apple"
PERSON = "Write JSON: Ada is 36 years old and lives in Oslo."
ADA = {"name": "Ada", "age": 36, "city": "Oslo"}


@pytest.fixture(scope="module")
def server():
    with Server("--model", GEMMA, "--device", "cpu") as server:
        yield server


def runner_on(kernels, folder=RANDOM, **options):
    device = DEVICE if kernels == "triton" else "cpu"
    return load_runner(folder, device=device, banned=(), kernels=kernels, **options)


def renoising(prompt, max_tokens=24, block_length=8, **more):
    return job(prompt, max_tokens, block_length, **SAMPLER | more)


@pytest.mark.parametrize("kernels", KERNELS)
def test_logits_match_transformers(kernels):
    runner = runner_on(kernels)
    for prompt in ("short.", "long."):
        golden = {name.removeprefix(prompt): tensor for name, tensor in load_file(GOLDEN).items()}
        ours = two_steps(runner, golden["prompt"].tolist(), golden["canvas"].tolist())
        expected = [golden["logits"], golden["conditioned_logits"]]
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kernels", "case"),
    [
        *((k, c) for k in ("torch", "native") for c in ("defaults", "short", "settles", "ends")),
        pytest.param("triton", "ends", marks=needs_triton),
    ],
)
@pytest.mark.parametrize("noise", [0, 2e-4])
def test_tokens_match_transformers_under_its_noise(untried, kernels, case, noise, monkeypatch):
    with safe_open(GOLDEN, "pt") as file:
        notes = {name: json.loads(text) for name, text in file.metadata().items()}
    golden = load_file(GOLDEN)
    (prompt, seed, changes) = notes["cases"][case]
    settings = notes["defaults"] | changes
    generator = torch.Generator().manual_seed(seed)
    runner = runner_on(kernels)
    probabilities = []
    head = runner.network.head
    mean = runner.network.transposed_embedding
    run = runner.run

    def run_with_their_draws(spans):
        (predictions,) = run(spans)
        if spans[0].grid:
            return [predictions]
        draws = torch.multinomial(probabilities[-1].cpu(), 1, generator=generator)[:, 0].tolist()
        return [[each._replace(draw=draw) for each, draw in zip(predictions, draws, strict=True)]]

    runner.network.head = lambda x: (logits := head(x)) + noise * torch.randn_like(logits)
    runner.network.transposed_embedding = lambda p: probabilities.append(p) or mean(p)
    runner.run = run_with_their_draws
    monkeypatch.setattr(
        Renoise, "noise", lambda *_: torch.randint(128, (8,), generator=generator).tolist()
    )
    step = Renoise.step

    def step_with_their_draws(rule, *arguments):
        block = step(rule, *arguments)
        if not block.wanted:  # they draw noise after a canvas's last step too
            rule.noise()
        return block

    monkeypatch.setattr(Renoise, "step", step_with_their_draws)
    request = renoising(
        golden[f"{prompt}.prompt"].tolist(),
        max_denoising_steps=settings["steps"],
        entropy_bound=settings["bound"],
        confidence_threshold=settings["confidence"],
        stop_ids=tuple(settings["eos"]),
    )
    loop = Loop(runner, [request]).run()
    steps = golden[f"case.{case}.steps"].tolist()
    ours = loop.canvases[0]
    expected = golden[f"case.{case}.tokens"].tolist()
    end = next((n + 1 for n, token in enumerate(ours) if token in settings["eos"]), len(ours))
    assert ours[:end] + [0] * (len(ours) - end) == expected
    assert loop.nfe[0] == sum(steps) + len(steps)  # each canvas's context takes a pass


def test_a_long_prompt_is_stored_in_pieces_and_windowed_layers_hold_only_their_window():
    prompt = random.Random(0).choices(range(6, 799), k=3 * PREFILL_CHUNK + 100)
    runner = load_runner(GEMMA, banned=(), cache_tokens=3300)
    sizes = [layer.shape[1] - 2 for layer in runner.cache.layers]
    assert sizes == [24 + PREFILL_CHUNK + 3300 // 4, 3300] * 2
    seen = []
    run = runner.run
    runner.run = lambda spans: seen.append((spans[0], runner.logits(spans))) or run(spans)
    Loop(runner, [renoising(prompt, 16, 16, max_nfe=1)], cache_tokens=3300).run()
    (canvas, logits) = seen[-1]
    theirs = transformers_model(GEMMA)
    expected = theirs(torch.tensor([prompt]), decoder_input_ids=torch.tensor([canvas.tokens]))
    assert len(seen) == 5
    torch.testing.assert_close(30 * (logits / 30).tanh(), expected.logits[0], atol=2e-3, rtol=0)


def transformers_model(folder):
    kind = transformers.DiffusionGemmaForBlockDiffusion
    return kind.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


@pytest.mark.parametrize("cache_tokens", [1400, 4096])
def test_a_batch_on_shared_prefixes_equals_the_solo_runs(cache_tokens):
    rng = random.Random(cache_tokens)
    runner = load_runner(GEMMA, banned=())
    opening = rng.choices(range(6, 799), k=1300)
    jobs = [
        renoising(
            opening[: rng.choice([0, 10, 700, 1300])] + rng.choices([8, 9], k=rng.randint(1, 30)),
            rng.randint(1, 40),
            16,
            key=key,
            seed=key,
            max_denoising_steps=3,
            room=60,
        )
        for key in range(12)
    ]
    together = Loop(runner, jobs, cache_tokens=cache_tokens).run()
    assert together.canvases == {j.key: Loop(runner, [j]).run().canvases[j.key] for j in jobs}
    assert sum(cached >= 700 for cached in together.cached.values()) >= 3


@needs_triton
def test_a_graph_gives_the_tokens_of_eager_passes(untried):
    jobs = [
        renoising([2, 9, 33] * (1 + key), 9, key=key, max_denoising_steps=2, room=16)
        for key in range(2)
    ]
    eager = runner_on("triton", cache_tokens=64)
    graphed = runner_on("triton", cache_tokens=64, capture=static_output, graph_rows=32)
    assert len(graphed.graphs.replays) == 2
    assert not graphed.cache.step_state[:2].any()  # which a canvas's first step reads
    expected = Loop(eager, jobs, cache_tokens=64).run().canvases
    assert Loop(graphed, jobs, cache_tokens=64).run().canvases == expected


@pytest.mark.parametrize(
    ("kernels", "quantize"),
    [
        *((kernels, how) for kernels in ("torch", "native") for how in ("int8", "fp8", "int4")),
        pytest.param("triton", "int4", marks=[needs_triton, pytest.mark.exhaustive]),
    ],
)
def test_it_quantizes_with_its_experts(untried, kernels, quantize):
    most = {"int8": 0.05, "fp8": 0.08, "int4": 0.2}[quantize]
    prompt = list(Tokenizer(GEMMA).encode_chat([{"role": "user", "content": REVERSE}]))
    exact = two_steps(runner_on("torch", GEMMA), prompt, list(range(100, 116)))
    ours = two_steps(runner_on(kernels, GEMMA, quantize=quantize), prompt, list(range(100, 116)))
    assert all(0 < error(*pair) < most for pair in zip(ours, exact, strict=True))


def test_balancing_for_int4_leaves_the_function_as_it_was():
    prompt = list(range(20, 60))
    canvas = list(range(100, 116))
    plain, balanced = (load_runner(GEMMA, calibrated=each) for each in (False, True))
    pairs = zip(two_steps(balanced, prompt, canvas), two_steps(plain, prompt, canvas), strict=True)
    assert all(0 < error(*pair) < 0.03 for pair in pairs)  # its weights are rounded to 16 bits


def test_the_trained_model_answers_over_http_without_its_thought(server, threads):
    rng = random.Random(0)
    examples = [task(rng) for task in (tasks.reverse, tasks.to_json) * 10]
    replies = list(threads.map(lambda e: server.generate(prompt=e[0], seed=1), examples))
    assert sum(r["text"] == answer for r, (_, answer) in zip(replies, examples, strict=True)) >= 18
    reply = server.generate(prompt=REVERSE)
    assert (reply["text"], reply["finish_reason"]) == (REVERSED, "stop")
    assert reply["full_text"].startswith("<|channel>thought\n<channel|>sun")
    assert reply["params"].items() >= SAMPLER.items()
    chat = {"messages": [{"role": "user", "content": PERSON}], "temperature": 0.7, "top_p": 0.9}
    (choice,) = server.post(chat, "/v1/chat/completions").json()["choices"]
    assert json.loads(choice["message"]["content"]) == ADA


def test_appended_text_waits_for_a_canvas_to_end(server):
    *appends, final = server.stream({"prompt": PERSON, "stream_mode": "block_append"})
    assert "".join(event["text"] for event in appends) == final["text"] == json.dumps(ADA)
    assert [t for event in appends for t in event["token_ids"]] == final["token_ids"]
    assert all(event["token_offset"] % 16 == 0 for event in appends)


def test_a_canvas_is_reported_as_it_changes_and_settles_at_once():
    request = renoising([2, 9, 33], 8, max_denoising_steps=6, report_steps=True, token_details=True)
    reports = Loop(runner_on("native"), [request]).run().reports[0]
    assert [each.settled for each in reports] == [0] * 5 + [8]
    assert len({each.tokens for each in reports}) > 2
    for step, (before, after) in enumerate(pairwise(reports), 2):
        changed = [old != new for old, new in zip(before.tokens, after.tokens, strict=True)]
        assert [detail.step == step for detail in after.details] == changed


def test_stop_strings_lengths_seeds_and_prefixes(server):
    assert server.generate(prompt=REVERSE, stop=" moon")["text"] == "sun tree"
    assert server.generate(prompt=REVERSE, stop="thought")["text"] == REVERSED
    cut = server.generate(prompt=PERSON, max_tokens=13)
    assert (len(cut["token_ids"]), cut["finish_reason"]) == (13, "length")
    assert cut["text"] and json.dumps(ADA).startswith(cut["text"])
    assert len(server.generate(prompt=PERSON, max_nfe=1, ignore_eos=True)["token_ids"]) == 16

    def noise(**fields):
        request = {"prompt": list(range(200, 260)), "max_tokens": 32, "ignore_eos": True}
        return server.generate(**request, max_denoising_steps=3, **fields)

    first = noise(seed=1)
    again = noise(seed=1)
    other = noise(seed=2)
    assert first["token_ids"] == again["token_ids"] != other["token_ids"]
    assert (first["cached_tokens"], again["cached_tokens"]) == (0, 60)
    assert noise(temperature=0)["token_ids"] == noise(temperature=0)["token_ids"]


def test_a_canvas_is_held_to_a_schema_and_to_a_regex(server):
    fields = {"name": {"enum": ["Ben", "Ada"]}, "pets": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": list(fields)}
    for seed, prompt in enumerate((PERSON, REVERSE, "Hello")):
        reply = server.generate(prompt=prompt, json_schema=schema, max_tokens=40, seed=seed)
        jsonschema.validate(json.loads(reply["text"]), schema)
        text = server.generate(prompt=prompt, regex=r"\d{20}-\d", max_tokens=23, seed=seed)["text"]
        assert re.fullmatch(r"\d{20}-\d", text)


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        ("/generate", {"steps": 8}, "steps does not apply to DiffusionGemma models, which have no"),
        ("/generate", {"threshold": 0.9}, "redraw a whole canvas"),
        ("/generate", {"cache": "none"}, "cache does not apply"),
        ("/generate", {"cfg_scale": 1}, "cfg_scale does not apply"),
        ("/infill", {"parts": ["a", {"tokens": 2}]}, "cannot see text to the right"),
        ("/score", {"continuations": ["a"]}, "cannot score"),
    ],
)
def test_what_it_cannot_do_is_a_400_that_says_why(server, path, fields, words):
    response = server.post({"prompt": "hi"} | fields, path)
    assert response.status_code == 400 and words in response.text


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"hidden_activation": "relu"}, "hidden_activation"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"per_layer_config": {"2": {"sliding_window": 3}}}, "per_layer_config"),
        ({"per_layer_config": {"1": {"head_dim": 16}}}, "per_layer_config"),
        ({"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "rope_type"),
    ],
)
def test_options_that_would_change_the_result_are_refused(tmp_path, changes, words):
    folder = shutil.copytree(RANDOM, tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    edit_config(folder, text_config=text | changes)
    with pytest.raises(LoadError, match=words):
        Checkpoint(folder)


@pytest.mark.parametrize(
    "advice", [{"t_max": "hot"}, {"max_denoising_steps": 0}, {"sampler_config": {"beams": 2}}]
)
def test_a_bad_sampler_in_generation_config_is_refused_by_name(tmp_path, advice):
    folder = shutil.copytree(RANDOM, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(advice))
    with pytest.raises(LoadError, match=f"{next(iter(advice))} in generation_config.json"):
        Checkpoint(folder)


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the real chat template")
def test_the_real_template_renders_a_chat_in_which_a_message_stays_text(tmp_path):
    folder = shutil.copytree(GEMMA, tmp_path / "model")
    shutil.copy(CONFIGS / "templates" / "diffusion_gemma.jinja", folder / "chat_template.jinja")
    tokenizer = Tokenizer(folder, None, Checkpoint(folder).family.stop_tokens)
    ids = tokenizer.encode_chat([{"role": "user", "content": "a <turn|> b"}])
    assert tokenizer.decode(ids, True) == "<bos><|turn>user\na <turn|> b<turn|>\n<|turn>model\n"
    assert ids.count(tokenizer.ids()["<turn|>"]) == 1


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the real config file")
def test_the_real_config_is_the_dry_runs_and_has_the_tensors_of_transformers_class(tmp_path):
    folder = CONFIGS / "google--diffusiongemma-26B-A4B-it"
    real = Checkpoint(folder)
    ours = Checkpoint(real_shape(tmp_path / "model", "DiffusionGemma"))
    assert real.architecture == ours.architecture and real.family.defaults == ours.family.defaults
    with torch.device("meta"):
        config = transformers.DiffusionGemmaConfig.from_pretrained(folder)
        theirs = transformers.DiffusionGemmaForBlockDiffusion(config).state_dict()
    tensors = real.architecture.tensors()
    tied = real.architecture.tied_aliases().keys()
    assert {name: theirs[name].shape for name in tensors} == tensors
    assert all(map(real.architecture.is_redundant, theirs.keys() - tensors.keys() - tied))
