"""A DFlash drafter: a few Qwen3 layers on a target's embedding, LM head and hidden states."""

from model.errors import LoadError
from model.families.architecture import Architecture, Drafts
from model.families.config import Config
from model.families.family import Family
from model.families.layout import NAMES, decoder


def describe(config: Config) -> Family:
    dflash_config = config.with_keys_of("dflash_config")
    depth = config.size("num_target_layers")
    dflash_config.require(final_logit_softcapping=None)
    taps = dflash_config.get("target_layer_ids") or _spread_over(
        depth, config.size("num_hidden_layers")
    )
    # The last layer cannot be read, because it runs only for the rows whose logits are wanted.
    if not isinstance(taps, list) or any(
        type(n) is not int or not 0 <= n < depth - 1 for n in taps
    ):
        raise LoadError(
            f"target_layer_ids in config.json must be layers from 0 to {depth - 2}, not {taps}. "
            "Choose another drafter"
        )
    if not isinstance(mask := dflash_config.mask(""), int):
        raise LoadError("config.json has no mask_token_id. Restore it from the model's source")
    names = {role: name.removeprefix("model.") for role, name in NAMES.items()}
    drafts = Drafts(tuple(taps), depth, max(2, dflash_config.size("block_size")))
    return Family("DFlash", decoder(config, names=names, qk_norm=True, drafts=drafts), mask=mask)


def _spread_over(depth: int, count: int) -> list[int]:
    """Return the authors' default target layers, for a config that lists none."""
    if count == 1:
        return [depth // 2]
    return [round(1 + n * (depth - 4) / (count - 1)) for n in range(count)]


def require_match(drafter: Architecture, target: Architecture) -> None:
    assert drafter.drafts
    for what, expected, actual in (
        ("layers", drafter.drafts.target_layers, target.layers),
        ("channels", drafter.width, target.width),
        ("token ids", drafter.vocab_size, target.vocab_size),
    ):
        if expected != actual:
            raise LoadError(
                f"this DFlash drafter is for a target with {expected} {what}, but --model has "
                f"{actual}. Use the drafter that was trained for that model"
            )
