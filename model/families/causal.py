"""Llama, Qwen2 and Qwen3 are ordinary left-to-right models."""

from model.families.config import Config
from model.families.family import Family
from model.families.layout import decoder


def describe(config: Config) -> Family:
    generation = config.generation
    defaults = {}
    if generation.get("do_sample"):
        # Missing values get transformers' defaults.
        hf_defaults = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}
        defaults = {name: generation.get(name, value) for name, value in hf_defaults.items()}
        if "min_p" in generation:
            defaults["min_p"] = generation["min_p"]
    if "repetition_penalty" in generation:
        defaults["repetition_penalty"] = Config(generation).number("repetition_penalty")
    return Family(
        config.class_name.removesuffix("ForCausalLM"),
        decoder(config),
        method="causal",
        attention="causal",
        shifted=True,
        stop_tokens=config.stop_ids(),
        defaults=defaults,
    )
