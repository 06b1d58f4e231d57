/* Decode the codes and the scales of the grouped formats that model/quant defines.
 *
 * A tile sees every format in the same form: a group's codes as eight words of unsigned bytes, and
 * for each group, or each half of one, a float32 scale and the value of code 0. */

#define CODE_WORDS (GROUP / 4) /* words per group, at one byte per code */
#define UNPACKED 32            /* a flag on a format whose codes are already one per byte */

/* How a stretch's words hold its scales. These must match formats.py.
 *   INT4_PAIRS    a bfloat16 scale and offset per group
 *   AFFINE        two float32 factors, then a float16 scale and offset per span
 *   SYMMETRIC     a float32 factor, then a float16 scale per group
 *   BYTE_PAIRS    two float16 factors, then a byte of scale and a byte of offset per group
 *   NIBBLE_PAIRS  the same, with a nibble of each per half
 *   BYTES, E4M3   a float32 factor, then a byte of scale per span */
enum { INT4_PAIRS, AFFINE, SYMMETRIC, BYTE_PAIRS, NIBBLE_PAIRS, BYTES, E4M3 };

/* The scales of one group or half, for both sides of a panel. */
typedef struct {
    floats scale[2], lowest[2];
} Scales;

INLINE int parts_of(int format) {
    return format == Q2 || format == Q3 || format == Q6 || format == FP4 || format == TABLE3 ? 2 : 1;
}

/* If the dot instruction takes two signed operands, codes that need all eight bits lose 128. */
INLINE int is_lowered(int format) { return !ZERO_POINT && (format == Q8 || format == TABLE4); }

/* Return field k of a plane of 1 or 2 bits. `words` has a stride of two vectors. */
INLINE ints narrow_field(const int bits, const ints *words, const int k) {
    const int per_word = 8 / bits;
    return words[k / per_word * 2] >> bits * (k % per_word) & (2 * bits - 1) * 0x01010101;
}

/* Return codes 4k to 4k + 3 of a group, one per byte. `words` has a stride of two vectors. */
INLINE ints four_codes(const int format, const ints *words, const int k, ints table) {
    if (format == INT4) return words[k / 2 * 2] >> 4 * (k % 2) & 0x0f0f0f0f;
    const int bits = code_bits(format);
    ints codes;
    if (bits == 8) codes = words[2 * k];
    else if (bits >= 4) codes = words[k % 4 * 2] >> 4 * (k / 4) & 0x0f0f0f0f;
    else codes = narrow_field(2, words, k);
    if (bits == 3) codes |= narrow_field(1, words + 4, k) << 2;
    if (bits == 5 || bits == 6) codes |= narrow_field(bits - 4, words + 8, k) << 4;
    if (format >= FP4) codes = look_up(table, codes);
    if (is_lowered(format)) codes ^= (int32_t)0x80808080;
    return codes;
}

INLINE ints table_of(const Matrix *m) {
    ints table;
    UNROLLED for (int lane = 0; lane < LANES; lane++) table[lane] = m->table[lane % 4];
    return table;
}

/* Decode the scale and the offset of span `n`. `words` has a stride of two vectors. */
INLINE void decode_span(const int scaling, const ints *words, const int n, floats *scale,
                        floats *offset) {
    floats factor = (floats)words[0];
    *offset = splat(0);
    if (scaling == INT4_PAIRS) {
        *scale = widened(BFLOAT16, words[2 * n], 0);
        *offset = widened(BFLOAT16, words[2 * n], 1);
    } else if (scaling == AFFINE) {
        *scale = widened(FLOAT16, words[4 + 2 * n], 0) * factor;
        *offset = widened(FLOAT16, words[4 + 2 * n], 1) * (floats)words[2];
    } else if (scaling == SYMMETRIC) {
        *scale = widened(FLOAT16, words[2 + n / 2 * 2], n % 2) * factor;
    } else if (scaling == BYTE_PAIRS || scaling == NIBBLE_PAIRS) {
        const int bits = scaling == BYTE_PAIRS ? 8 : 4, per_word = 16 / bits;
        ints pair = words[2 + n / per_word * 2] >> 2 * bits * (n % per_word);
        *scale = to_floats(pair & ((1 << bits) - 1)) * widened(FLOAT16, words[0], 0);
        *offset = to_floats(pair >> bits & ((1 << bits) - 1)) * widened(FLOAT16, words[0], 1);
    } else if (scaling == BYTES) {
        *scale = to_floats(words[2 + n / 4 * 2] << (24 - 8 * (n % 4)) >> 24) * factor;
    } else {
        *scale = widened(FP8, words[2 + n / 4 * 2], n % 4) * factor;
    }
}

/* Decode the scales of `count` groups or halves, of which 2^`shift` share each stored scale. */
INLINE void decode_as(const int scaling, const ints *restrict words, const int count, int shift,
                      float middle, Scales *restrict to) {
    UNROLLED for (int n = 0; n < count; n++)
        UNROLLED for (int side = 0; side < 2; side++) {
            floats scale, offset;
            decode_span(scaling, words + side, n >> shift, &scale, &offset);
            to[n].scale[side] = scale;
            to[n].lowest[side] = offset - middle * scale;
        }
}

/* Decode the scales of the stretch that begins at `words`. */
NOINLINE void decode_scales(const Matrix *m, const ints *words, Scales *to) {
    const int groups = STRETCH / GROUP;
    float middle = is_lowered(m->format) ? m->middle - 128 : m->middle;
    switch (m->scaling) {
    case INT4_PAIRS: return decode_as(INT4_PAIRS, words, groups, 0, middle, to);
    case AFFINE: return decode_as(AFFINE, words, groups, __builtin_ctz(m->span / GROUP), middle, to);
    case SYMMETRIC: return decode_as(SYMMETRIC, words, groups, 0, middle, to);
    case BYTE_PAIRS: return decode_as(BYTE_PAIRS, words, groups, 0, middle, to);
    case NIBBLE_PAIRS: return decode_as(NIBBLE_PAIRS, words, 2 * groups, 0, middle, to);
    case E4M3: return decode_as(E4M3, words, 2 * groups, 0, middle, to);
    }
    if (m->span == GROUP) decode_as(BYTES, words, groups, 0, middle, to);
    else decode_as(BYTES, words, 2 * groups, 0, middle, to);
}

/* Dequantize one column of a panel into `row`. */
static void dequantize_column(const Matrix *m, const ints *panel, int side, int lane, float *row) {
    const int format = m->format, bits = code_bits(format);
    Scales scales[2 * STRETCH / GROUP] ALIGNED;
    ints table = table_of(m);
    for (i64 k = 0; k < m->inputs; k += 4) {
        const ints *stretch = panel + 2 * (k / STRETCH) * stretch_words(m);
        int within = k % STRETCH;
        if (within == 0) decode_scales(m, stretch, scales);
        const ints *group = stretch + 2 * (m->scale_words + within / GROUP * bits) + side;
        int32_t codes = four_codes(format, group, within % GROUP / 4, table)[lane];
        const Scales *own = scales + within * parts_of(format) / GROUP;
        for (int i = 0; i < 4; i++, codes >>= 8) {
            int code = ZERO_POINT ? (uint8_t)codes : (int8_t)codes;
            row[k + i] = code * own->scale[side][lane] + own->lowest[side][lane];
        }
    }
}

/* Look up embedding rows as float32, from a float or grouped format. Return 0 if an id is out of
 * range. */
int read_rows(const Matrix *m, const uint32_t *packed, const i64 *ids, float *rows, i64 count) {
    i64 words = column_words(m);
    uint32_t column[words];
    for (i64 row = 0; row < count; row++) {
        if (ids[row] < 0 || ids[row] >= m->outputs) return 0;
        i64 start = column_start(ids[row], m->outputs, words);
        if (has_groups(m->format)) {
            const ints *panel = (const ints *)packed + start / (2 * LANES) * 2;
            dequantize_column(m, panel, start / LANES % 2, start % LANES, rows + row * m->inputs);
            continue;
        }
        for (i64 word = 0; word < words; word++) column[word] = packed[start + word * 2 * LANES];
        read_row(m->format, column, rows + row * m->inputs, m->inputs);
    }
    return 1;
}
