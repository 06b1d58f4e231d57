"""DiffusionGemma, which has no mask token: it resamples a whole canvas until it converges."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from model.errors import LoadError
from model.families.architecture import Architecture, Experts, Heads, Kind, Parameter, Rope, Shape
from model.families.config import Config
from model.families.family import Family, Vision

_DECODER = "model.decoder."
_ENCODER = "model.encoder."
_SLIDING = "sliding_attention"
_FULL = "full_attention"
_NORMS = {
    "attention_norm": "input_layernorm",
    "attended_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "dense_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "routed_norm": "post_feedforward_layernorm_2",
    "fed_norm": "post_feedforward_layernorm",
}


@dataclass(frozen=True, kw_only=True)
class GemmaArchitecture(Architecture):
    """DiffusionGemma's architecture. The inherited head sizes are for sliding-window layers."""

    full_layers: frozenset[int]
    full_heads: Heads

    @property
    def rope_table_size(self) -> int:
        """Zero: tables for the long context would take 0.8 GB, so each pass computes its own."""
        return 0

    def heads_of(self, layer: int) -> Heads:
        return self.full_heads if layer in self.full_layers else super().heads_of(layer)

    def parameters(self) -> dict[str, Parameter]:
        module = _DECODER + "self_conditioning."
        conditioning = {
            "norm": Parameter("vector", {module + "pre_norm.weight": (self.width,)}),
            **self._mlp(module),
        }
        prefixed = {f"conditioning.{name}": parameter for name, parameter in conditioning.items()}
        return prefixed | super().parameters()

    def _mlp(self, module: str) -> dict[str, Parameter]:
        shape = self.mlp_width, self.width
        gate_up = {f"{module}{name}_proj.weight": shape for name in ("gate", "up")}
        return {
            "gate_up": Parameter("matrix", dict(gate_up)),
            "down": Parameter("matrix", {f"{module}down_proj.weight": shape[::-1]}),
        }

    def _layer(self, number: int) -> dict[str, Parameter]:
        assert self.experts
        width = self.width
        count = self.experts.count
        inner = self.experts.width
        kv_heads, size, _, window = self.heads_of(number)
        layer = f"layers.{number}."

        def stack(kind: Kind, shapes: Mapping[str, Shape]) -> Parameter:
            return Parameter(kind, {_DECODER + layer + name: s for name, s in shapes.items()})

        # A full-attention layer has no V projection. It uses K, before the K norm, as V.
        heads = {"q": self.heads, "k": kv_heads}
        if window:
            heads["v"] = kv_heads
        qkv = {
            f"self_attn.{n}_proj.weight": (head_count * size, width)
            for n, head_count in heads.items()
        }
        scalars = (
            f"{side}{layer}layer_scalar" for side in (_ENCODER + "language_model.", _DECODER)
        )
        return {
            **{role: stack("vector", {f"{n}.weight": (width,)}) for role, n in _NORMS.items()},
            "qkv": stack("matrix", qkv),
            "qk_norms": stack("vector", {f"self_attn.{n}_norm.weight": (size,) for n in "qk"}),
            "out": stack("matrix", {"self_attn.o_proj.weight": (width, self.heads * size)}),
            **self._mlp(f"{_DECODER}{layer}mlp."),
            "router_norm": stack("vector", {"router.scale": (width,)}),
            "router": stack("router", {"router.proj.weight": (count, width)}),
            "expert_gains": stack("router", {"router.per_expert_scale": (count,)}),
            "experts.gate_up": stack(
                "experts", {"experts.gate_up_proj": (count, 2 * inner, width)}
            ),
            "experts.down": stack("experts", {"experts.down_proj": (count, width, inner)}),
            "scalars": Parameter("vector", dict.fromkeys(scalars, (1,))),
        }

    def tied_aliases(self) -> dict[str, str]:
        decoder_names = (
            n for n in self.tensors() if n.startswith(_DECODER) and "self_conditioning" not in n
        )
        shared = (name for name in decoder_names if not name.endswith("layer_scalar"))
        return super().tied_aliases() | {
            n.replace(_DECODER, _ENCODER + "language_model."): n for n in shared
        }

    def is_redundant(self, tensor: str) -> bool:
        """The encoder's remaining tensors are the vision tower's, which is loaded separately."""
        return tensor.startswith(_ENCODER) or super().is_redundant(tensor)


def describe(config: Config) -> Family:
    text = config.with_keys_of("text_config")
    return Family(
        "DiffusionGemma",
        _architecture(text),
        method="renoising",
        attention="block",
        pads_left=True,
        needs_bos=True,
        stop_tokens=(*config.stop_ids(text), "<turn|>", "<|tool_response>"),
        defaults={"block_length": config.size("canvas_length", 256), **_sampler(config.generation)},
        vision=_vision(config, text.size("vocab_size")),
    )


def _vision(config: Config, vocab_size: int) -> Vision | None:
    placeholder = config.size("image_token_id", 258880)
    if not config.get("vision_config") or placeholder >= vocab_size:
        return None
    tower = config.with_keys_of("vision_config")
    return Vision(
        config=config.get("vision_config"),
        prefix=_ENCODER + "vision_tower.",
        projection=_ENCODER + "embed_vision.embedding_projection.weight",
        heads=tower.size("num_attention_heads", 12),
        patch_size=tower.size("patch_size", 16),
        pooling=tower.size("pooling_kernel_size", 3),
        max_tokens=config.size("vision_soft_tokens_per_image", 280),
        placeholder=placeholder,
        opener=config.size("boi_token_id", 255999),
        closer=config.size("eoi_token_id", 258882),
    )


def _architecture(config: Config) -> GemmaArchitecture:
    config.require(
        attention_bias=False, hidden_activation="gelu_pytorch_tanh", tie_word_embeddings=True
    )
    config.choice("use_bidirectional_attention", ["vision"], "vision")
    layers = config.size("num_hidden_layers")
    heads = config.size("num_attention_heads")
    kinds = config.get("layer_types", [_SLIDING if (n + 1) % 6 else _FULL for n in range(layers)])
    if not isinstance(kinds, list) or [k in (_SLIDING, _FULL) for k in kinds] != [True] * layers:
        config.refuse("layer_types", f"{_SLIDING} or {_FULL} for each of {layers} layers")
    # transformers always gives the last layer full attention, whatever the config says.
    full = frozenset({layers - 1, *(n for n, kind in enumerate(kinds) if kind == _FULL)})
    size = config.size("head_dim", 256)
    kv_heads = config.divisor("num_key_value_heads", of=heads)
    return GemmaArchitecture(
        layers=layers,
        width=config.size("hidden_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=size,
        mlp_width=config.size("intermediate_size"),
        vocab_size=config.size("vocab_size"),
        context=config.size("max_position_embeddings"),
        rope=_rope(config, _SLIDING, size),
        norm_eps=config.number("rms_norm_eps", 1e-6),
        names={
            "embedding": _DECODER + "embed_tokens",
            "norm": _DECODER + "norm",
            "head": "lm_head",
        },
        tied=True,
        qk_norm=True,
        experts=Experts(
            layers=frozenset(range(layers)),
            count=config.size("num_experts"),
            active=config.size_up_to("top_k_experts", config.size("num_experts")),
            width=config.size("moe_intermediate_size"),
            normalized=True,
        ),
        network="gemma",
        gelu=True,
        window=config.size("sliding_window", 512),
        softcap=config.number("final_logit_softcapping", 30),
        has_sandwich_norms=True,
        is_self_conditioning=True,
        full_layers=full,
        full_heads=_full_heads(config, full, heads, kv_heads),
    )


def _full_heads(config: Config, layers: frozenset[int], heads: int, kv_heads: int) -> Heads:
    """Return the attention settings of the full-attention layers.

    The published config has two keys for them. A config saved by transformers has a per-layer table
    instead.
    """
    if table := config.get("per_layer_config"):
        overrides = table.get(max(table)) if isinstance(table, dict) else None
        has_known_keys = isinstance(overrides, dict) and overrides.keys() <= {
            "head_dim",
            "num_key_value_heads",
        }
        expected = {str(n): overrides for n in layers}
        if (
            not has_known_keys
            or {n.lstrip("0") or "0": entry for n, entry in table.items()} != expected
        ):
            config.refuse("per_layer_config", "the same sizes of heads for each full layer")
        sizes = Config(overrides or {})
        size = sizes.size("head_dim", config.size("head_dim", 256))
        kv_heads = sizes.divisor("num_key_value_heads", of=heads, default=kv_heads)
    else:
        size = config.size("global_head_dim", 512)
        kv_heads = config.divisor("num_global_key_value_heads", of=heads, default=kv_heads)
    return Heads(kv_heads, size, _rope(config, _FULL, size))


def _rope(config: Config, kind: str, size: int) -> Rope:
    defaults: dict[str, Any] = {"rope_theta": 1e4}
    if kind == _FULL:
        defaults = {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25}
    ropes = config.with_keys_of("rope_parameters")
    rope = ropes.with_keys_of(kind) if ropes.get(kind) else Config(defaults)
    rope.require(factor=1)
    if rope.choice("rope_type", ["default", "proportional"], "default") == "default":
        rope.require(partial_rotary_factor=1)
    rotary_fraction = min(1, rope.number("partial_rotary_factor", 1))
    return Rope(
        rope.number("rope_theta"), size, scaling={"turning": int(rotary_fraction * size // 2)}
    )


def _sampler(generation: Mapping[str, Any]) -> dict[str, Any]:
    """Return the denoising settings of generation_config.json, with transformers' defaults."""
    sampler = generation.get("sampler_config", {})
    if not isinstance(sampler, dict) or not sampler.keys() <= {"_cls_name", "entropy_bound"}:
        raise LoadError(
            f"sampler_config in generation_config.json is {sampler}, but only the entropy bound is "
            "implemented. Restore the file from the model's source"
        )
    defaults = {
        "max_denoising_steps": 48,
        "t_min": 0.4,
        "t_max": 0.8,
        "stability_threshold": 1,
        "confidence_threshold": 0.005,
    }
    settings = {name: generation.get(name, value) for name, value in defaults.items()}
    settings["entropy_bound"] = sampler.get("entropy_bound", 0.1)
    for name, value in settings.items():
        kinds = (int,) if isinstance(defaults.get(name), int) else (int, float)
        minimum = {"max_denoising_steps": 1, "t_max": 0.01}.get(name, 0)
        if type(value) not in kinds or not minimum <= value < math.inf:
            raise LoadError(
                f"{name} in generation_config.json is {value!r}, but must be a number from "
                f"{minimum} up. Restore the file from the model's source"
            )
    return settings | {"temperature": 1.0}
