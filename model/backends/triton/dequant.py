"""Dequantize packed weights into tensor core operands, in registers. Read `packing.py` first.

A 32-bit word holds two 16-bit floats, so each instruction here dequantizes two weights. An integer
code needs no int-to-float conversion: writing it into the low bits of 128.0 in bfloat16 gives the
float 128 + code, and likewise with 1024.0 in float16. Tensors of words are [outputs, groups, half,
octet, thread].

Each function with inline PTX has a fallback in plain Triton. That is used for float32, in the
interpreter, and on a GPU where the PTX fails its start-up check.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from model.backends.layouts import BLOCK_OUTPUTS

_BLOCK = tl.constexpr(BLOCK_OUTPUTS)
_BOTH = tl.constexpr(0x00010001)  # multiply by this to copy a 16-bit value into both halves
_EVERY_BYTE = tl.constexpr(0x01010101)


@triton.jit
def _arange(anywhere: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Return `tl.arange(0, COUNT)`, disguised as a fully masked load.

    Triton dequantizes in the tensor core's register layout only if every input of the operand is a
    load or a constant. With a plain `arange`, it would send the operand through shared memory.
    """
    values = tl.arange(0, COUNT)
    return tl.load(anywhere + values, values < 0, values).to(tl.uint32)


@triton.jit
def _places(codes: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `half`, `octet` and `thread`, each along its axis of a tensor of words."""
    half = _arange(codes, 2)[None, None, :, None, None]
    octet = _arange(codes, 2)[None, None, None, :, None]
    thread = _arange(codes, 4)[None, None, None, None, :]
    return half, octet, thread


@triton.jit
def _load(
    plane: tl.tensor, block: tl.tensor, inputs: tl.tensor, first: tl.tensor, SPAN: tl.constexpr,
    COUNT: tl.constexpr, VALUES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load [outputs, COUNT * VALUES] from input `first` on. A plane has VALUES per SPAN inputs."""
    output = tl.arange(0, block.shape[0]) % _BLOCK
    column = tl.arange(0, COUNT * VALUES)[None, :]
    own = plane + block.to(tl.int64) * (tl.cdiv(inputs, SPAN) * _BLOCK * VALUES) + output * VALUES
    at = own[:, None] + (column // VALUES * _BLOCK * VALUES + column % VALUES)
    return tl.load(at + first // SPAN * (_BLOCK * VALUES))


@triton.jit
def _words(
    plane: tl.tensor, block: tl.tensor, inputs: tl.tensor, first: tl.tensor, GROUPS: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    words = _load(plane, block, inputs, first, 32, GROUPS, BITS).to(tl.uint32, bitcast=True)
    OCTETS: tl.constexpr = 2 if BITS == 8 or BITS == 2 else 1
    return tl.reshape(words, block.shape[0], GROUPS, 1, OCTETS, BITS // OCTETS)


@triton.jit
def _shift(octet: tl.tensor, thread: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return the bit at which a code's field begins in its byte."""
    if BITS == 4:
        shift = 4 * octet
    elif BITS == 2:
        shift = 2 * thread
    else:
        shift = 4 * octet + thread
    return shift


@triton.jit
def _spread(values: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Repeat each column of [outputs, columns], so that there are WIDTH."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    repeated = tl.broadcast_to(values[:, :, None], ROWS, COLUMNS, WIDTH // COLUMNS)
    return tl.reshape(repeated, ROWS, WIDTH)


@triton.jit
def _by_input(words: tl.tensor) -> tl.tensor:
    """Broadcast words to [outputs, inputs]. Both inputs of a pair get that pair's word."""
    ROWS: tl.constexpr = words.shape[0]
    GROUPS: tl.constexpr = words.shape[1]
    every = tl.broadcast_to(words, ROWS, GROUPS, 2, 2, 4)
    return _spread(tl.reshape(every, ROWS, GROUPS * 16), GROUPS * 32)


@triton.jit
def _as_floats(words: tl.tensor, DTYPE: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    """Read each word as two float16s, or for any other DTYPE as two bfloat16s."""
    pairs = _by_input(words)
    if PTX:
        floats = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,r", [pairs], DTYPE.value, True, 2
        )
    else:
        odd = (tl.arange(0, pairs.shape[1]) % 2).to(tl.uint32)[None, :]
        bits = (pairs >> 16 * odd).to(tl.uint16)
        floats = bits.to(tl.float16 if tl.float16 == DTYPE else tl.bfloat16, bitcast=True).to(DTYPE)
    return floats


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:
        TYPE: tl.constexpr = "f16x2" if a.dtype == tl.float16 else "bf16x2"
        CODE: tl.constexpr = f"fma.rn.{TYPE} $0, $1, $2, $3;"
        result = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], a.dtype, True, 2)
    else:
        result = (a.to(tl.float32) * b.to(tl.float32) + c.to(tl.float32)).to(a.dtype)
    return result


@triton.jit
def _mask_into(
    words: tl.tensor, MASK: tl.constexpr, into: tl.tensor, PTX: tl.constexpr
) -> tl.tensor:
    """Return `words & MASK ^ into` in one lop3 instruction, where the compiler would use two."""
    if PTX:
        CODE: tl.constexpr = f"lop3.b32 $0, $1, {MASK}, $2, 0x6A;"
        result = tl.inline_asm_elementwise(CODE, "=r,r,r", [words, into], tl.uint32, True, 1)
    else:
        result = words & MASK ^ into
    return result


@triton.jit
def _word(VALUE: tl.constexpr) -> tl.tensor:
    return tl.full([1, 1, 1, 1, 1], VALUE, tl.uint32)


@triton.jit
def _moved(
    words: tl.tensor, source: tl.tensor, TARGET: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Rotate the words so that bit `source` becomes bit TARGET."""
    distance = (source + 32 - TARGET) & 31
    if PTX:
        CODE: tl.constexpr = "shf.r.wrap.b32 $0, $1, $1, $2;"
        moved = tl.inline_asm_elementwise(CODE, "=r,r,r", [words, distance], tl.uint32, True, 1)
    else:
        moved = words >> distance | words << (32 - distance & 31)
    return moved


@triton.jit
def _constant(VALUE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.full([1, 1], VALUE, tl.float32).to(DTYPE)


@triton.jit
def _float_levels(
    words: tl.tensor, shift: tl.tensor, BITS: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr
) -> tl.tensor:
    """Convert the e4m3 or e2m1 codes at bit `shift` of each half of `words` to DTYPE."""
    MANTISSA: tl.constexpr = 3 if BITS == 8 else 1
    BIAS: tl.constexpr = 7 if BITS == 8 else 1
    IS_FLOAT16: tl.constexpr = tl.float16 == DTYPE
    if PTX and IS_FLOAT16 and BITS == 8 and cuda_capability_geq(8, 9):
        CONVERT: tl.constexpr = """{ .reg .b32 w; .reg .b16 low, high; prmt.b32 w, $1, 0, 0x20;
            mov.b32 {low, high}, w; cvt.rn.f16x2.e4m3x2 $0, low; }"""
        pairs = _by_input(words >> shift)
        levels = tl.inline_asm_elementwise(CONVERT, "=r,r,r", [pairs], DTYPE.value, True, 2)
    else:
        # Move the bit fields to their positions in the wider type, then multiply to correct the
        # exponent bias.
        LOWEST: tl.constexpr = (10 if IS_FLOAT16 else 7) - MANTISSA
        signs = words << (16 - BITS - shift) & 0x80008000
        SIZE_MASK: tl.constexpr = (2 ** (BITS - 1) - 1 << LOWEST) * _BOTH
        floats = _mask_into(_moved(words, shift, LOWEST, PTX), SIZE_MASK, signs, PTX)
        gain = _constant(2.0 ** ((15 if IS_FLOAT16 else 127) - BIAS), DTYPE)
        levels = _fma(_as_floats(floats, DTYPE, PTX), gain, _constant(0.0, DTYPE), PTX)
    return levels


@triton.jit
def _scale_bytes(
    weight: tl.tuple, block: tl.tensor, inputs: tl.tensor, base: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return [outputs, spans] of words whose low bits are a span's two-level scales."""
    SPAN: tl.constexpr = LAYOUT.span
    first = base + offset // 64 * 64
    words = _load(weight.scales, block, inputs, first, 64, max(WIDTH // 64, 1), 1).to(tl.uint32)
    within = _arange(weight.codes, min(WIDTH, 64) // SPAN)[None, None, :] * SPAN + offset % 64
    shifts = within // (8 // LAYOUT.scale_bytes)
    return tl.reshape(words[:, :, None] >> shifts, block.shape[0], WIDTH // SPAN)


@triton.jit
def _two_factors(
    weight: tl.tuple, block: tl.tensor, inputs: tl.tensor, base: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the factors of the scales and of the offsets, each [outputs, 1]."""
    factors = _load(weight.factors, block, inputs, base, 256, 1, 2).to(tl.float32)
    return tl.split(tl.reshape(factors, block.shape[0], 1, 2))


@triton.jit
def group_scales(
    weight: tl.tuple, block: tl.tensor, inputs: tl.tensor, base: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the scales and offsets of WIDTH inputs from `base + offset` on, as [outputs, spans].

    `base` is a multiple of 64. Calls with the same `base` share loads where possible.
    """
    SPAN: tl.constexpr = LAYOUT.span
    COUNT: tl.constexpr = max(WIDTH // SPAN, 1)
    offsets = tl.zeros([1, 1], tl.float32)
    if LAYOUT.scaling == "symmetric":
        scales = _load(weight.scales, block, inputs, base + offset, SPAN, COUNT, 1)
    elif LAYOUT.scaling == "affine":
        pairs = _load(weight.scales, block, inputs, base + offset, SPAN, COUNT, 2)
        scales, offsets = tl.split(tl.reshape(pairs, block.shape[0], COUNT, 2))
    elif LAYOUT.has_offsets:
        BITS: tl.constexpr = SPAN // 4  # of a scale, and of an offset
        small = _scale_bytes(weight, block, inputs, base, offset, WIDTH, LAYOUT)
        for_scales, for_offsets = _two_factors(weight, block, inputs, base)
        scales = (small & 2**BITS - 1).to(tl.float32) * for_scales
        offsets = (small >> BITS & 2**BITS - 1).to(tl.float32) * for_offsets
    else:
        signed = _scale_bytes(weight, block, inputs, base, offset, WIDTH, LAYOUT).to(tl.int8)
        factor = _load(weight.factors, block, inputs, base, 256, 1, 1).to(tl.float32)
        if LAYOUT.is_float:  # move e4m3's bits into a float32, then fix the exponent bias
            bits = (signed.to(tl.int32) << 20) & ~0x78000000
            scales = bits.to(tl.float32, bitcast=True) * 2.0**120 * factor
        else:
            scales = signed.to(tl.float32) * factor
    return scales, offsets


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Pick four of the eight bytes of two words, by four nibbles that are each under 8."""
    if PTX:
        CODE: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        picked = tl.inline_asm_elementwise(
            CODE, "=r,r,r,r", [low, high, selectors], tl.uint32, True, 1
        )
    else:
        picked = tl.zeros(selectors.shape, tl.uint32)
        for place in tl.static_range(4):
            index = selectors >> 4 * place & 7
            picked |= (tl.where(index < 4, low, high) >> 8 * (index & 3) & 255) << 8 * place
    return picked


@triton.jit
def _table_levels(
    weight: tl.tuple, block: tl.tensor, inputs: tl.tensor, first: tl.tensor, GROUPS: tl.constexpr,
    LAYOUT: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Look codes up in the format's table. Return signed bytes, in the words of 8-bit codes."""
    _, octet, thread = _places(weight.codes)
    TABLE: tl.constexpr = LAYOUT.table
    words = _words(weight.codes, block, inputs, first, GROUPS, LAYOUT.low_bits)
    if LAYOUT.bits == 3:
        high = _words(weight.high_bits, block, inputs, first, GROUPS, 1)
        selectors = words >> 16 * (thread >> 1) + 2 * (thread & 1) & 0x3333
        selectors = _mask_into(_moved(high, 16 * octet + thread, 2, PTX), 0x4444, selectors, PTX)
    else:
        selectors = (words & 0x77777777) >> 16 * octet
    levels = _permute(_word(TABLE % 2**32), _word((TABLE >> 32) % 2**32), selectors, PTX)
    if LAYOUT.bits == 4:  # a code's top bit chooses between the two halves of the table
        upper = _permute(_word((TABLE >> 64) % 2**32), _word(TABLE >> 96), selectors, PTX)
        halves = _mask_into(words >> 1, 0x44444444, _word(0x32103210), PTX)
        levels = _permute(levels, upper, halves >> 16 * octet, PTX)
    return levels


@triton.jit
def dequantize_tile(
    weight: tl.tuple, block: tl.tensor, inputs: tl.tensor, base: tl.tensor, offset: tl.tensor,
    WIDTH: tl.constexpr, LAYOUT: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Dequantize [outputs, WIDTH] from input `base + offset` on, without any per-row scale."""
    half, octet, thread = _places(weight.codes)
    BITS: tl.constexpr = LAYOUT.bits
    GROUPS: tl.constexpr = WIDTH // 32
    LOW: tl.constexpr = 8 if LAYOUT.table else LAYOUT.low_bits  # the bits of a field in `words`
    if LAYOUT.table:
        words = _table_levels(weight, block, inputs, base + offset, GROUPS, LAYOUT, PTX)
    else:
        words = _words(weight.codes, block, inputs, base + offset, GROUPS, LOW)
    shift = 8 * half
    if LOW < 8:
        shift += _shift(octet, thread, LOW)

    if LAYOUT.is_float:
        levels = _float_levels(words, shift, BITS, DTYPE, PTX)
    else:
        BASE: tl.constexpr = 1024 if tl.float16 == DTYPE else 128
        BASE_BITS: tl.constexpr = 0x6400 if tl.float16 == DTYPE else 0x4300
        codes = words >> shift
        # Flipping bit 6 of a small signed byte adds 64 to it.
        LIFT: tl.constexpr = 64 if LAYOUT.has_small_table else 0
        ONTO: tl.constexpr = (BASE_BITS | LIFT) * _BOTH
        raised = _mask_into(codes, min(2**LOW - 1, 127) * _BOTH, _word(ONTO), PTX)
        if BITS > LOW:
            high = _words(weight.high_bits, block, inputs, base + offset, GROUPS, BITS - LOW)
            high = _moved(high, 8 * half + _shift(octet, thread, BITS - LOW), LOW, PTX)
            raised = _mask_into(high, (2**BITS - 2**LOW) * _BOTH, raised, PTX)
        if LAYOUT.has_small_table:
            minus_base = _constant(-BASE - LIFT, DTYPE)
        elif LOW == 8:  # bfloat16 has 7 mantissa bits, so the 8th bit selects what to subtract
            MINUS: tl.constexpr = 0x8000 if LAYOUT.table else 0x8080  # a table's bytes are signed
            lowered = _mask_into(codes, 128 * _BOTH, _word((MINUS | BASE_BITS) * _BOTH), PTX)
            minus_base = _as_floats(lowered, DTYPE, PTX)
        elif LAYOUT.counts_from_zero:
            minus_base = _constant(-BASE, DTYPE)
        else:
            minus_base = _constant(-BASE - LAYOUT.middle, DTYPE)
        levels = _fma(_as_floats(raised, DTYPE, PTX), _constant(1.0, DTYPE), minus_base, PTX)

    if LAYOUT.has_groups:
        scales, offsets = group_scales(weight, block, inputs, base, offset, WIDTH, LAYOUT)
        scales = _spread(scales.to(DTYPE), WIDTH)
        levels = _fma(levels, scales, _spread(offsets.to(DTYPE), WIDTH), PTX)
    return levels


@triton.jit
def _twice_e2m1(codes: tl.tensor) -> tl.tensor:
    """Return twice the value of the e2m1 code in each byte's low nibble, as signed bytes."""
    sizes = codes & 7 * _EVERY_BYTE
    # 0 to 4 stay as they are, and 5, 6 and 7 become 6, 8 and 12.
    large = (sizes >> 2 & _EVERY_BYTE) * 3
    extra = sizes & large
    sizes += extra + (extra & extra >> 1 & _EVERY_BYTE) * 2
    negative = codes >> 3 & _EVERY_BYTE
    return ((sizes ^ negative * 127) + negative) ^ negative * 128


@triton.jit
def signed_bytes(
    weight: tl.tuple, block: tl.tensor, inputs: tl.tensor, first: tl.tensor,
    LAYOUT: tl.constexpr, PTX: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a group's quantized values times `byte_gain`, as four signed bytes per word."""
    _, octet, thread = _places(weight.codes)
    BITS: tl.constexpr = LAYOUT.bits
    LOW: tl.constexpr = LAYOUT.low_bits
    if LAYOUT.table:
        codes = _table_levels(weight, block, inputs, first, 1, LAYOUT, PTX)
    else:
        codes = _words(weight.codes, block, inputs, first, 1, LOW)
        if LOW < 8:
            codes = codes >> _shift(octet, thread, LOW) & (2**LOW - 1) * _EVERY_BYTE
        if BITS > LOW:
            high = _words(weight.high_bits, block, inputs, first, 1, BITS - LOW)
            high = _moved(high, _shift(octet, thread, BITS - LOW), LOW, PTX)
            codes |= high & (2**BITS - 2**LOW) * _EVERY_BYTE
        if LAYOUT.is_float:
            codes = _twice_e2m1(codes)
        elif not LAYOUT.counts_from_zero:
            codes = codes << (8 - BITS) ^ 128 * _EVERY_BYTE  # this subtracts the middle code
    return tl.reshape(tl.broadcast_to(codes, codes.shape[0], 1, 1, 2, 4), codes.shape[0], 8)


@triton.constexpr_function
def byte_gain(layout: tl.constexpr) -> int:
    if layout.is_float:
        return 2
    return 1 if layout.counts_from_zero or layout.table else 2 ** (8 - layout.bits)


@triton.jit
def int8_term(
    words: tl.tensor, weight: tl.tuple, block: tl.tensor, inputs: tl.tensor, base: tl.tensor,
    offset: tl.tensor, TERM: tl.constexpr, LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Split a group that has a scale for each half into two terms, each signed bytes times a scale.

    A tensor core takes all 32 inputs at once. The bytes of a word alternate between the halves.
    """
    if LAYOUT.has_offsets:  # a nibble times a 2-bit code fits a byte, and the offsets are a term
        first = _scale_bytes(weight, block, inputs, base, offset, 16, LAYOUT) >> 4 * TERM & 15
        second = _scale_bytes(weight, block, inputs, base, offset + 16, 16, LAYOUT) >> 4 * TERM & 15
        codes = words if TERM == 0 else tl.full(words.shape, _EVERY_BYTE, tl.uint32)
        term = (codes & 0x00FF00FF) * first + (codes & 0x7F007F00) * second
        scale = _two_factors(weight, block, inputs, base)[TERM]
    else:  # each half is a term, in which the other half is zero
        term = words & 0x00FF00FF << 8 * TERM
        scale = group_scales(weight, block, inputs, base, offset + 16 * TERM, 16, LAYOUT)[0]
    return term, scale


@triton.jit
def as_int8(words: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """Read [outputs, 8] words as int8 [outputs, 32], in the order of `activations.round_groups`."""
    quads = _spread(words, 32)
    if PTX:
        codes = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r,r,r,r", [quads], tl.int8, True, 4
        )
    else:
        codes = (quads >> 8 * (tl.arange(0, 32) % 4).to(tl.uint32)[None, :]).to(tl.int8)
    return codes
