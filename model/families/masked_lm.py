"""ModernBERT and the other masked LMs run through transformers' own classes."""

from model.families.config import Config
from model.families.family import Family


def describe(config: Config) -> Family:
    return Family(
        config.class_name.removesuffix("ForMaskedLM"),
        architecture=None,
        mask=config.mask("[MASK]"),
        stop_tokens=(*config.stop_ids(), "[SEP]"),
        stop_strings=("[/Answer]",),  # how dllm-hub's chat models end a turn; it is no one token
        defaults={"cache": "none"},
    )
