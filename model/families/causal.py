"""Llama, Qwen2 and Qwen3 are ordinary left-to-right models."""

from model.families.config import Config
from model.families.family import Family
from model.families.layout import decoder


def describe(config: Config) -> Family:
    advice, defaults = config.generation, {}
    if advice.get("do_sample"):
        # Where the authors name no value, they get transformers' own.
        usual = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}
        defaults = {name: advice.get(name, value) for name, value in usual.items()}
    penalized = advice.get("repetition_penalty", 1) != 1
    return Family(
        config.class_name.removesuffix("ForCausalLM"),
        decoder(config),
        method="causal",
        shifted=True,
        stop_tokens=config.stop_ids(),
        defaults=defaults,
        notice="the repetition_penalty in generation_config.json is not applied" * penalized,
    )
