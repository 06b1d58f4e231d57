"""Dream, Dream-Coder and DiffuCoder: a bidirectional Qwen2 that keeps its shifted logits."""

from model.families.config import Config
from model.families.family import Family
from model.families.layout import decoder

_CONTEXT = 2048  # the authors' limit; the config has Qwen's


def describe(config: Config) -> Family:
    sampling = {"temperature": 0.1, "top_p": 0.9}
    if config.named("diffucoder"):
        sampling = {"temperature": 0.4 if config.named("cpgrpo") else 0.2, "top_p": 0.95}
    return Family(
        "Dream",
        decoder(config, qkv_bias=True, context=_CONTEXT),
        shifted=True,
        tempered="always",
        mask=config.mask("<|mask|>"),
        stop_tokens=(*config.stop_ids(), "<|im_end|>", "<|dlm_pad|>"),
        defaults={"remasking": "entropy", **sampling},
        # Fast-dLLM's settings. At a temperature of 0.1 every candidate would pass a threshold.
        parallel_defaults={"remasking": "low_confidence", "temperature": 0.0, "top_p": 1.0},
    )
