"""Images: decoding them, their logits against transformers', and their K/V."""

import base64
import json
import random
import struct
import zlib

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil

from engine import InvalidRequest, SamplingParams
from engine.errors import UnreadableImage
from engine.messages import VisionInfo
from engine.params.resolution import resolve
from engine.text.pictures import MAX_IMAGE_BYTES, PictureReader
from engine.text.prompter import Prompter
from engine.text.tokenizer import Tokenizer
from engine.worker.methods import method_of
from model.checkpoint.files import Checkpoint
from model.spans import PREFILL_CHUNK
from tests.support import families, parrot
from tests.support.fixtures import CONFIGS
from tests.support.interpreter import DEVICE, needs_triton
from tests.support.models import load_runner
from tests.support.vision import PROCESSOR, encoded, part, picture, saved, user
from tests.support.worker import Loop, job, model_info

REAL = VisionInfo(0, 0, 0, side=48, max_tokens=280)


def read(data):
    return PictureReader(REAL).read(data)


def pixels_of(read_picture):
    width, height = read_picture.size
    return np.frombuffer(read_picture.pixels, np.uint8).reshape(height, width, 3)


@pytest.mark.parametrize("size", [(1, 1), (90, 60), (1179, 2556), (768, 768), (9000, 7), (3, 700)])
def test_a_picture_has_the_pixels_that_transformers_processor_gives(size):
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    image = Image.fromarray(noise)
    ours = read(encoded(image, compress_level=0))
    processor = Gemma4ImageProcessorPil(input_data_format="channels_first")
    expected = processor([noise.transpose(2, 0, 1)])
    resized = processor([pixels_of(ours).transpose(2, 0, 1)], do_resize=False)
    assert [ours.tokens] == expected["num_soft_tokens_per_image"]
    assert np.array_equal(resized["pixel_values"], expected["pixel_values"])


def with_orientation(image, format_, **options):
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    return encoded(image.transpose(Image.Transpose.ROTATE_90), format_, exif=exif, **options)


def test_files_as_people_save_them_give_the_clean_picture():
    clean = picture(1)
    clean.paste("white", (0, 0, 30, 20))
    clear = clean.convert("RGBA")
    clear.paste((0, 0, 0, 0), (0, 0, 30, 20))
    palette = clean.quantize(256, Image.Quantize.MAXCOVERAGE)
    data = encoded(clean)
    variants = {
        "rotated": with_orientation(clean, "PNG"),
        "rotated WebP": with_orientation(clean, "WEBP", lossless=True),
        "alpha": encoded(clear),
        "palette": encoded(palette),
        "transparent GIF": encoded(palette, "GIF", transparency=palette.getpixel((0, 0))),
        "animated": encoded(
            clean, "WEBP", lossless=True, save_all=True, append_images=[picture(2)]
        ),
        "mislabelled": f"data:image/jpeg;base64,{data}",
        "wrapped": base64.encodebytes(saved(clean)).decode(),
        "URL-safe": base64.urlsafe_b64encode(saved(clean)).decode().rstrip("="),
    }
    assert [name for name, each in variants.items() if read(each) != read(data)] == []
    lossy = {"quality": 100, "subsampling": 0}
    for each in (
        encoded(clean.convert("CMYK"), "JPEG", **lossy),
        with_orientation(clean, "JPEG", **lossy),
    ):
        assert np.abs(pixels_of(read(each)).astype(int) - pixels_of(read(data))).max() < 8
    grey = np.array(clean.convert("L"))
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    assert read(encoded(deep)) == read(encoded(Image.fromarray(grey)))


def test_damaged_metadata_does_not_spoil_an_image():
    clean = picture(1)
    assert read(encoded(clean, exif=b"no TIFF header")) == read(encoded(clean))
    cmyk = clean.convert("CMYK")
    assert read(encoded(cmyk, "JPEG", icc_profile=b"no profile")) == read(encoded(cmyk, "JPEG"))


def claiming(width, height):
    """Return a small PNG whose header claims that size."""
    png = bytearray(saved(picture(0)))
    png[16:24] = struct.pack(">II", width, height)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return base64.b64encode(png).decode()


@pytest.mark.parametrize(
    "source, cause",
    [
        (lambda _: "http://localhost/cat.png", "fetches none"),
        (lambda file: file.as_uri(), "fetches none"),
        (str, "not"),
        (lambda _: encoded(picture(0), "TIFF"), "not a PNG"),
        (lambda _: base64.b64encode(saved(picture(0))[:-60]).decode(), "damaged"),
        (lambda _: claiming(9000, 9000), "pixels"),
        (lambda _: claiming(11_000, 11_000), "pixels"),
        (lambda _: claiming(10**6, 10**6), "pixels"),
        (lambda _: "A" * (2 * MAX_IMAGE_BYTES), "bytes"),
    ],
)
def test_what_is_no_readable_image_is_refused_with_its_cause(tmp_path, source, cause):
    picture(0).save(file := tmp_path / "cat.png")
    with pytest.raises(UnreadableImage, match=cause):
        read(source(file))


class Seer:
    """Prepares requests as the parent does."""

    def __init__(self, folder, tokenizer=None):
        family = Checkpoint(folder).family
        vision = family.vision
        ids = vision.placeholder, vision.opener, vision.closer
        if tokenizer:
            ids = tokenizer.ids_of(["<|image|>", "<|image>", "<image|>"])
        self.vision = VisionInfo(*ids, side=6, max_tokens=70)
        self.info = model_info(method_of(family, None), 832, vision=self.vision)
        self.tokenizer = tokenizer or Tokenizer(folder)
        self.prompter = Prompter(self.tokenizer, vision=self.vision)

    def prompt(self, *messages, limit=4096, **fields):
        params, decoding = resolve(SamplingParams(messages=messages, **fields), {}, self.info)
        return self.prompter.encode(params, decoding, limit)

    def job(self, *messages, key=0):
        prompt = self.prompt(*messages)
        fields = self.info.defaults | {"max_nfe": 1, "temperature": 0}
        return job(prompt.ids, 16, key=key, pictures=prompt.pictures, **fields)

    def text(self, prompt):
        return self.tokenizer.decode(prompt.ids, specials=True).replace("<|image|>", "")


@pytest.fixture(scope="module")
def seer(seeing_gemma):
    return Seer(seeing_gemma)


def canvas_logits(runner, loop, request):
    """Run a request, and return its canvas, that canvas's logits, and each prefill's range."""
    seen = []
    run = runner.run
    runner.run = lambda spans: seen.append((spans[0], runner.logits(spans))) or run(spans)
    loop.add(request)
    loop.run()
    del runner.run
    *prefills, (canvas, logits) = seen
    capped = 30 * (logits.cpu() / 30).tanh()
    return canvas.tokens, capped, [(span.start, span.stop) for span, _ in prefills]


@pytest.mark.parametrize("kernels", ["torch", "native", pytest.param("triton", marks=needs_triton)])
def test_logits_match_transformers(untried, monkeypatch, seeing_gemma, seer, kernels):
    chunk = 128 if kernels == "triton" else PREFILL_CHUNK  # the interpreter is slow
    monkeypatch.setattr("engine.worker.lanes.caching.PREFILL_CHUNK", chunk)
    images = [picture(1), picture(2, 40, 200)]
    request = seer.job(user(images[0], "1" * (chunk - 110), images[1], "What is it?"))
    second = request.pictures[1].positions
    assert second.start < chunk < second.stop and len(second) > 2 * 24  # the window
    device = DEVICE if kernels == "triton" else "cpu"
    runner = load_runner(seeing_gemma, device=device, banned=(), kernels=kernels)
    canvas, logits, prefills = canvas_logits(runner, Loop(runner), request)
    assert prefills == [(0, second.start), (second.start, len(request.prompt))]

    theirs = transformers.DiffusionGemmaForBlockDiffusion.from_pretrained(seeing_gemma).eval()
    inputs = Gemma4ImageProcessorPil(**PROCESSOR)(images, return_tensors="pt")
    ids = torch.tensor([request.prompt])
    with torch.no_grad():
        expected = theirs(
            ids,
            decoder_input_ids=torch.tensor([canvas]),
            pixel_values=inputs["pixel_values"],
            image_position_ids=inputs["image_position_ids"],
            mm_token_type_ids=(ids == seer.vision.placeholder).long(),
        )
    torch.testing.assert_close(logits, expected.logits[0], atol=1e-4, rtol=0)


def test_only_the_same_image_shares_its_keys_and_values(seeing_gemma, seer):
    runner = load_runner(seeing_gemma, banned=())
    shared = Loop(runner)
    almost = picture(1)
    almost.paste("black", (80, 50, 90, 60))
    jobs = [seer.job(user(each, "Well?"), key=n) for n, each in enumerate([picture(1), almost] * 2)]
    assert len({each.prompt for each in jobs}) == 1
    logits = [canvas_logits(runner, shared, each)[1] for each in jobs]
    image = jobs[0].pictures[0].positions
    assert shared.cached[1] == image.start and shared.cached[2] > image.stop
    assert torch.equal(logits[0], logits[2]) and torch.equal(logits[1], logits[3])
    assert (logits[0] - logits[1]).abs().max() > 1e-3


def test_a_cache_that_evicts_part_of_an_image_changes_no_logit(seeing_gemma, seer):
    rng = random.Random(0)
    runner = load_runner(seeing_gemma, banned=())
    jobs = [seer.job(user(picture(n), "1" * 3 * n), key=n) for n in range(4)]
    alone = [canvas_logits(runner, Loop(runner), each)[1] for each in jobs]
    crowded = Loop(runner, cache_tokens=170)
    for number in rng.choices(range(4), k=16):
        logits = canvas_logits(runner, crowded, jobs[number])[1]
        torch.testing.assert_close(logits, alone[number], atol=1e-4, rtol=0)


def test_the_oldest_images_of_a_long_history_become_placeholders(seer):
    turns = [
        m for n in range(18) for m in (user(picture(n)), {"role": "assistant", "content": "a"})
    ]
    prompt = seer.prompt(*turns[:-1])
    newest = [seer.prompt(turn).pictures[0].picture for turn in turns[8::2]]
    assert [each.picture for each in prompt.pictures] == newest
    assert seer.text(prompt).count("[image: left out") == 4
    short = seer.prompt(*turns[:-1], limit=2000)
    assert len(short.ids) <= 1500 and short.pictures[-1].picture == newest[-1]
    with pytest.raises(InvalidRequest, match="17 images, but the limit is 16"):
        seer.prompt(user(*map(picture, range(17))))


def test_a_bad_image_fails_only_the_turn_that_brings_it(seer):
    bad = user(picture(0), part("https://localhost/cat.png"))
    with pytest.raises(InvalidRequest, match="image 2 of the last message is a URL"):
        seer.prompt(bad)
    later = seer.prompt(bad, user("And now?"))
    assert len(later.pictures) == 1 and "since it is a URL" in seer.text(later)


def test_a_tools_image_that_the_template_leaves_out_becomes_a_placeholder(seeing_gemma):
    template = """{% for m in messages %}{% if m.content is string %}{{ m.content }}
        {% else %}{% for part in m.content %}{{ part.text }}
        {% if part.type == "image" and "seen" in m.content[0].text %}<|image|>{% endif %}
        {% endfor %}{% endif %}{% endfor %}"""
    seer = Seer(
        seeing_gemma, parrot.tokenizer_with(template, ["<|image|>", "<|image>", "<image|>"])
    )
    result = {**user(picture(2)), "role": "tool", "tool_call_id": "a"}
    call = {"role": "assistant", "tool_calls": [{"id": "a", "name": "look", "arguments": {}}]}
    prompt = seer.prompt(user("seen", picture(1)), call, result)
    assert len(prompt.pictures) == 1 and "the chat template cannot show it" in seer.text(prompt)
    with pytest.raises(InvalidRequest, match="chat template does not show it"):
        seer.prompt(user(picture(1)))


def test_an_images_token_in_a_text_stays_text(seer):
    prompt = seer.prompt(user("<|image|>", picture(0)))
    assert prompt.ids.count(seer.vision.placeholder) == prompt.pictures[0].picture.tokens


@pytest.mark.skipif(not CONFIGS.exists(), reason="needs the published template")
def test_the_published_template_places_each_image_of_a_tool_loop(seeing_gemma):
    template = (CONFIGS / "templates" / "diffusion_gemma.jinja").read_text()
    specials = [*families.PUBLISHED["diffusion_gemma"][1], "<|image|>", "<|image>", "<image|>"]
    seer = Seer(seeing_gemma, parrot.tokenizer_with(template, specials))
    calls = [{"id": name, "name": "look", "arguments": json.dumps({"at": name})} for name in "ab"]
    results = [
        {**user(name, picture(n, 30 * n, 60)), "role": "tool", "tool_call_id": name}
        for n, name in ((3, "b"), (2, "a"))
    ]
    prompt = seer.prompt(
        user("Look:", picture(1, 30, 60), "Well?"),
        {"role": "assistant", "tool_calls": calls},
        *results,
        tools=[{"name": "look"}],
    )
    text = seer.text(prompt)
    assert "Look:<|image><image|>Well?" in text and text.count("<tool_response|><|image>") == 2
    widths = [each.picture.size[0] for each in prompt.pictures]
    assert len(widths) == 3 and widths == sorted(widths)  # the results are in their calls' order
