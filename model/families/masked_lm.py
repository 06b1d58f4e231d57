"""ModernBERT and the other masked LMs run through transformers' own classes."""

from model.families.config import Config
from model.families.family import Family


def describe(config: Config) -> Family:
    return Family(
        config.class_name.removesuffix("ForMaskedLM"),
        architecture=None,
        mask=config.mask("[MASK]"),
        stop_tokens=(*config.stop_ids(), "[SEP]"),
        # dllm-hub's chat models end a turn with this, which is not a single token.
        stop_strings=("[/Answer]",),
        defaults={"cache": "none"},
    )
