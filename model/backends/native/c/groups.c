/* Decode a group of 32 weights in any of the grouped formats that model/quant defines.
 *
 * Every format is presented to a tile in the same unpacked form: eight words of unsigned codes,
 * then a float32 scale and a float32 offset (LOWEST, the value of code 0). A format with a scale
 * for each half of a group has two of each. */

#define CODE_WORDS (GROUP / 4) /* words per group, at one byte per code */
#define UNPACKED 16            /* a flag on a format whose groups are already unpacked */
enum { SCALE = CODE_WORDS, LOWEST }; /* these words follow the codes, once for each half */

INLINE int parts_of(int format) { return format == Q6 || format == FP4 ? 2 : 1; }
INLINE int unpacked_words(int format) { return CODE_WORDS + 2 * parts_of(format); }

/* Return twice the value of each e2m1 code, plus 12. */
INLINE ints fp4_levels(ints codes) {
    bytes size = (bytes)codes & 7, is_negative = (bytes)codes > 7;
    size += ((size > 4) & (size - 4)) + ((size == 7) & 2);
    return (ints)((size ^ is_negative) - is_negative + 12);
}

/* Return codes 4k to 4k + 3 of a group, one per byte. `words` points just past the group's scales,
 * and has a stride of two vectors. */
INLINE ints four_codes(const int format, const ints *words, const int k) {
    if (format == INT4) return words[k / 2 * 2] >> 4 * (k % 2) & 0x0f0f0f0f;
    if (format == Q8) return words[2 * k] ^ (ZERO_POINT ? 0 : (int32_t)0x80808080);
    ints low = words[k % 4 * 2] >> 4 * (k / 4) & 0x0f0f0f0f;
    if (format == Q5) return low | (words[8] >> k & 0x01010101) << 4;
    if (format == Q6) return low | (words[8 + k / 4 * 2] >> 2 * (k % 4) & 0x03030303) << 4;
    return format == FP4 ? fp4_levels(low) : low;
}

/* Return word `index` of a group's unpacked form. */
INLINE ints group_word(const int format, const ints *group, const ints *factors, const int index) {
    if (format & UNPACKED) return group[2 * index];
    if (index < SCALE) return four_codes(format, group + 2, index);
    const int half = (index - SCALE) / 2, is_scale = (index - SCALE) % 2 == 0;
    if (format == INT4) {
        floats scale = widened(BFLOAT16, *group, 0);
        if (is_scale) return (ints)scale;
        return (ints)(widened(BFLOAT16, *group, 1) - 8 * scale);
    }
    floats scale = widened(FLOAT16, *group, half) * (floats)factors[2 * half];
    if (format == FP4) return (ints)(scale * (is_scale ? 0.5f : -6));
    if (is_scale) return (ints)scale;
    if (format == Q6) return (ints)(-32 * scale);
    floats lowest = widened(FLOAT16, *group, 1) * (floats)factors[2];
    /* If the dot instruction takes two signed operands, `four_codes` has subtracted 128. */
    if (format == Q8 && !ZERO_POINT) lowest += 128 * scale;
    return (ints)lowest;
}

/* Dequantize the column in `lane` into `row`. `column` points to the vector with its first word. */
static void widen_column(int format, const ints *column, int lane, i64 inputs, float *row) {
    for (i64 k = 0; k < inputs; k += 4) {
        const ints *factors = column + k / STRETCH * 4;
        const ints *group =
            column + 2 * (header_words(format, inputs) + k / GROUP * step_words(format));
        int word = k % GROUP / 4, part = 2 * (word * parts_of(format) / CODE_WORDS);
        int32_t codes = group_word(format, group, factors, word)[lane];
        float scale = ((floats)group_word(format, group, factors, SCALE + part))[lane];
        float lowest = ((floats)group_word(format, group, factors, LOWEST + part))[lane];
        for (int i = 0; i < 4; i++, codes >>= 8)
            row[k + i] = (ZERO_POINT ? (uint8_t)codes : (int8_t)codes) * scale + lowest;
    }
}

/* Look up embedding rows as float32, from a float or grouped format. Return 0 if an id is out of
 * range. */
int read_rows(const uint32_t *packed, const i64 *ids, float *rows, i64 format, i64 count,
              i64 inputs, i64 outputs) {
    i64 words = column_words(format, inputs);
    uint32_t column[words];
    for (i64 row = 0; row < count; row++) {
        if (ids[row] < 0 || ids[row] >= outputs) return 0;
        i64 start = column_start(ids[row], outputs, words);
        if (has_groups(format)) {
            const ints *vectors = (const ints *)packed + start / LANES;
            widen_column(format, vectors, start % LANES, inputs, rows + row * inputs);
            continue;
        }
        for (i64 word = 0; word < words; word++) column[word] = packed[start + word * 2 * LANES];
        read_row(format, column, rows + row * inputs, inputs);
    }
    return 1;
}
