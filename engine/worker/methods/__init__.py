"""The registry of decoding methods. A model's family names one of these."""

from __future__ import annotations

from engine.worker.methods.base import Method
from engine.worker.methods.block import BlockDiffusion, CausalContextDiffusion, SubBlockDiffusion
from engine.worker.methods.causal import Causal
from engine.worker.methods.editing import Editing
from engine.worker.methods.indel import Indel
from engine.worker.methods.masked import MaskedDiffusion
from engine.worker.methods.renoising import Renoising
from model.families.family import Family

METHODS: dict[str, type[Method]] = {
    "diffusion": MaskedDiffusion,
    "block_diffusion": BlockDiffusion,
    "sub_block_diffusion": SubBlockDiffusion,
    "causal_diffusion": CausalContextDiffusion,
    "editing": Editing,
    "indel": Indel,
    "renoising": Renoising,
    "causal": Causal,
}


def method_of(family: Family, mask_id: int | None) -> Method:
    return METHODS[family.method](family, mask_id)
