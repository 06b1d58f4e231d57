"""The card decides how work is cut up.

A step has too few tiles to keep a GPU busy, so several programs may share each tile's sum. Each
writes its part, and the one that arrives last adds them all up in a fixed order. That needs no
second launch, and unlike atomic additions it gives the same bits every time.
"""

import torch
import triton
import triton.language as tl

_MOST_SPLITS = 8
_MOST_ROW_TILES = 16  # of a matmul that is split


class Card:
    def __init__(self, device: torch.device, processors: int = 1) -> None:
        """`processors` is what the interpreter is to have. A GPU is asked for its own."""
        self.processors, self.has_tensor_cores = processors, True
        if device.type == "cuda":
            properties = torch.cuda.get_device_properties(device)
            self.processors = properties.multi_processor_count
            self.has_tensor_cores = properties.major >= 8  # Triton does not use Turing's
        # Each tile has a count, and tiles are split only if they are fewer than the processors.
        self.arrivals = torch.zeros(
            _MOST_ROW_TILES * self.processors, dtype=torch.int32, device=device
        )

    def splits(self, tiles: int) -> int:
        return max(1, min(round(self.processors / tiles), _MOST_SPLITS))

    def parts(self, splits: int, values: int) -> torch.Tensor:
        """Give room for `values` 32-bit words from each split. A lone split uses none."""
        return self.arrivals.new_empty(splits * values) if splits > 1 else self.arrivals


@triton.jit
def arrives_last(arrivals: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Count this program in. The last one sees the others' slot_mapping, and clears the count."""
    tl.debug_barrier()  # so that every thread's stores precede the one thread's atomic
    is_last = tl.atomic_add(arrivals, 1) == splits - 1
    if is_last:
        tl.store(arrivals, 0)
    return is_last
