"""A tiny random DiffusionGemma with a vision tower, and images for it."""

import base64
import io
import json
import shutil

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

from tests.support.fixtures import GEMMA

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn>{{ m.role | replace('assistant', 'model') }}\n"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ '<|image|>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
    "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
PROCESSOR = {"max_soft_tokens": 70, "patch_size": 2, "pooling_kernel_size": 3}


def make_seeing_gemma(folder):
    tokenizer = Tokenizer.from_file(str(GEMMA / "tokenizer.json"))
    tokens = {"boi": "<|image>", "image": "<|image|>", "eoi": "<image|>"}
    tokenizer.add_special_tokens(list(tokens.values()))
    config = json.loads((GEMMA / "config.json").read_text())
    config |= {f"{name}_token_id": tokenizer.token_to_id(text) for name, text in tokens.items()}
    config["text_config"] |= {"vocab_size": 832, "use_bidirectional_attention": "vision"}
    config["vision_config"] |= {"hidden_size": 16, "num_attention_heads": 2, "standardize": True}
    config["vision_config"] |= {"num_key_value_heads": 2, "position_embedding_size": 256}
    config["dtype"] = "float32"
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        config = transformers.DiffusionGemmaConfig(**config)
        model = transformers.DiffusionGemmaForBlockDiffusion(config)
        tower = model.model.encoder.vision_tower
        for weight in (*tower.parameters(), tower.std_bias, tower.std_scale):
            weight.normal_(std=0.3)
        model.model.encoder.embed_vision.embedding_projection.weight.normal_(std=0.3)
    model.save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name in ("tokenizer_config.json", "generation_config.json"):
        shutil.copy(GEMMA / name, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": PROCESSOR}))
    return folder


def picture(seed, width=90, height=60):
    """Return blocks of random colours, few enough for a palette."""
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def saved(image, format_="PNG", **options):
    file = io.BytesIO()
    image.save(file, format_, **options)
    return file.getvalue()


def encoded(image, format_="PNG", **options):
    return base64.b64encode(saved(image, format_, **options)).decode()


def part(image):
    data = image if isinstance(image, str) else f"data:image/png;base64,{encoded(image)}"
    return {"type": "image_url", "image_url": {"url": data}}


def user(*contents):
    """A text becomes a text part, and an image an image part."""
    parts = [{"type": "text", "text": c} if isinstance(c, str) else c for c in contents]
    return {"role": "user", "content": [p if isinstance(p, dict) else part(p) for p in parts]}
