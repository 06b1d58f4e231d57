/* The memory layout of each weight format, and its conversion to float32.
 *
 * The weights of one output are a column of 32-bit words:
 *   the floats   the values, as many to a word as fit
 *   FP8          the scale, then the values
 *   INT8         the scale, the sum of the codes, then the codes
 *   the others   for each stretch, its scales and then the codes of each of its groups
 *
 * A matrix is packed as [panel][word][2][LANES], so a matmul reads it sequentially. The first
 * vector of a pair has columns from the first half of the outputs, and the second has the matching
 * columns of the second half. So matching gate and up outputs are in the same panel. */

/* These must match formats.py. BFLOAT16_DOT also rounds the activations to bfloat16, which the
 * CPU's dot product instruction requires. */
enum {
    FLOAT32, BFLOAT16, FLOAT16, FP8, BFLOAT16_DOT, INT8,
    INT4, Q2, Q3, Q4, Q5, Q6, Q8,
    FP4, TABLE3, TABLE4, /* the codes of these index a table */
};

#define GROUP 32    /* inputs that share a scale */
#define STRETCH 256 /* inputs whose scales are stored together: ggml's super-block */

/* The description of a matrix, or of each matrix in a stack. formats.py writes it. */
typedef struct {
    i64 format, inputs, outputs;
    /* The rest is for grouped formats. A weight is (code - middle) * scale + offset. */
    i64 scaling, scale_words, span, middle;
    int32_t table[4]; /* an unsigned byte for each code */
} Matrix;

INLINE int per_word(int format) {
    return format == FLOAT32 ? 1 : format == FP8 || format == INT8 ? 4 : 2;
}
INLINE int has_groups(int format) { return format >= INT4; }
INLINE int code_bits(int format) {
    switch (format) {
    case Q2: return 2;
    case Q3: case TABLE3: return 3;
    case Q5: return 5;
    case Q6: return 6;
    case Q8: return 8;
    default: return 4;
    }
}
/* One step of the inner loop covers a group, or one word if the format has no groups. */
INLINE int step_words(int format) { return has_groups(format) ? code_bits(format) : 1; }
INLINE int step_inputs(int format) { return has_groups(format) ? GROUP : per_word(format); }
INLINE i64 header_words(int format) { return format == INT8 ? 2 : format == FP8; }
INLINE i64 stretch_words(const Matrix *m) {
    return m->scale_words + STRETCH / GROUP * code_bits(m->format);
}
INLINE i64 column_words(const Matrix *m) {
    return header_words(m->format) + CEIL_DIV(m->inputs, STRETCH) * m->scale_words +
           CEIL_DIV(m->inputs, step_inputs(m->format)) * step_words(m->format);
}
INLINE i64 half_of(i64 outputs) { return CEIL_DIV(outputs, 2); }
INLINE i64 panels_of(i64 outputs) { return CEIL_DIV(half_of(outputs), LANES); }

i64 packed_words(const Matrix *m) { return panels_of(m->outputs) * column_words(m) * 2 * LANES; }

int has_bfloat16_dot(void) {
#ifdef DOT_BFLOAT16
    return 1;
#endif
    return 0;
}

/* Return the index of an output's first word. Its other words follow at a stride of 2 * LANES. */
INLINE i64 column_start(i64 output, i64 outputs, i64 words) {
    i64 side = output >= half_of(outputs), within = output - side * half_of(outputs);
    return (within / LANES * words * 2 + side) * LANES + within % LANES;
}

/* ---- Narrow floats ------------------------------------------------------------------------- */

/* Convert the float16 or e4m3 in the high bits of each lane to float32. The other bits must be
 * zero. No intermediate value is a subnormal float32, which is slow on many CPUs. */
INLINE floats from_small_float(ints bits, const int exponent_bits) {
    const int bias = (1 << (exponent_bits - 1)) - 1;
    ints size = (bits & INT32_MAX) >> (8 - exponent_bits);
    floats as_normal = (floats)(size + ((127 - bias) << 23));
    floats as_subnormal = as_normal + as_normal - 1.0f / (1 << (bias - 1));
    ints is_not_finite = size >= (exponent_bits == 5 ? 31 << 23 : 127 << 20);
    return (floats)((ints)smaller(as_normal, as_subnormal) | (bits & INT32_MIN) | is_not_finite);
}

/* Return element `part` of each word as float32. */
INLINE floats widened(const int format, ints words, const int part) {
    if (format == FLOAT32) return (floats)words;
    if (format == FP8) return from_small_float(words << (24 - 8 * part) & ~0xffffff, 4);
#ifdef FROM_FLOAT16
    if (format == FLOAT16)
        return (floats)FROM_FLOAT16(__builtin_convertvector(words >> 16 * part, halves));
#endif
    ints bits = words << 16 * (1 - part) & ~0xffff;
    return format == FLOAT16 ? from_small_float(bits, 5) : (floats)bits;
}

/* Round to the nearest bfloat16 or float16, and return it in the low half of each lane. */
INLINE ints narrowed(const int format, floats values) {
    floats size = smaller(splat(format == FLOAT16 ? 65536 : INFINITY), magnitude(values));
    ints bits = (ints)size & (size == size), sign = (ints)values >> 16 & 0x8000;
    if (format != FLOAT16)
        return sign | (bits + 0x7fff + (bits >> 16 & 1)) >> 16 | ((size != size) & 0x7fff);
    ints normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    ints subnormal = (ints)(size + 0.5f) - (ints)splat(0.5f);
    ints rounded = (ints)pick(size < 0x1p-14f, (floats)subnormal, (floats)normal);
    return sign | (ints)pick(size == size, (floats)rounded, (floats)splat_word(0x7fff));
}

INLINE void write_row(const int format, const float *from, void *to, i64 count) {
    if (format == FLOAT32) memcpy(to, from, count * sizeof *from);
    for (i64 i = 0; format != FLOAT32 && i < count; i += LANES) {
        halves row =
            __builtin_convertvector(narrowed(format, load(from + i, count - i, 0)), halves);
        if (count - i >= LANES) *(halves *)((uint16_t *)to + i) = row;
        else memcpy((uint16_t *)to + i, &(halves[]){row}, 2 * (count - i));
    }
}

INLINE void read_row(const int format, const void *from, float *to, i64 count) {
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) {
        const halves *narrow = (const halves *)((const uint16_t *)from + i);
        *(floats *)(to + i) = format == FLOAT32
                                  ? *(const floats *)((const float *)from + i)
                                  : widened(format, __builtin_convertvector(*narrow, ints), 0);
    }
    for (; i < count; i++)
        to[i] = format == FLOAT32 ? ((const float *)from)[i]
                                  : widened(format, splat_word(((const uint16_t *)from)[i]), 0)[0];
}

/* ---- Packing ------------------------------------------------------------------------------- */

/* Reorder a word of eight int4 codes so that the first four are in the low nibbles of its bytes. A
 * mask or a shift then extracts four consecutive codes. */
INLINE uint32_t interleaved(uint32_t codes) {
    uint32_t swap = (codes ^ codes >> 8) & 0x0000ff00;
    codes ^= swap | swap << 8;
    swap = (codes ^ codes >> 4) & 0x00f000f0;
    return codes ^ (swap | swap << 4);
}

/* Build the packed column for one weight row. `scales` is from `scale_words` in formats.py. */
static void make_column(const Matrix *m, const char *codes, const uint32_t *scales, i64 row,
                        uint32_t *column) {
    i64 format = m->format, inputs = m->inputs, header = header_words(format);
    if (has_groups(format)) {
        i64 groups = inputs / GROUP, bits = code_bits(format);
        const uint32_t *words = (const uint32_t *)codes + row * groups * bits;
        scales += row * CEIL_DIV(inputs, STRETCH) * m->scale_words;
        for (i64 left = groups; left > 0; left -= STRETCH / GROUP) {
            i64 count = MIN(left, STRETCH / GROUP) * bits;
            for (i64 i = 0; i < m->scale_words; i++) *column++ = *scales++;
            for (i64 i = 0; i < count; i++)
                column[i] = format == INT4 ? interleaved(words[i]) : words[i];
            column += count, words += count;
        }
        return;
    }
    i64 size = inputs * 4 / per_word(format);
    column[column_words(m) - 1] = 0; /* an odd row fills only half of this word */
    memcpy(column + header, codes + row * size, size);
    if (header) column[0] = scales[row];
    if (format == INT8) {
        int32_t sum = 0;
        for (i64 i = 0; i < inputs; i++) sum += ((const int8_t *)codes)[row * inputs + i];
        column[1] = sum;
    }
}

/* Pack `count` matrices that are stacked by rows. */
void pack(const Matrix *m, const char *codes, const uint32_t *scales, uint32_t *packed, i64 count) {
    i64 outputs = m->outputs, words = column_words(m);
    i64 panels = panels_of(outputs), half = half_of(outputs);
#ifdef MADV_HUGEPAGE /* A step reads every weight, and would miss the TLB at each small page. */
    uintptr_t huge = 2 << 20, start = CEIL_DIV((uintptr_t)packed, huge) * huge;
    uintptr_t end = (uintptr_t)(packed + count * packed_words(m)) / huge * huge;
    if (start < end) madvise((void *)start, end - start, MADV_HUGEPAGE);
#endif
#pragma omp parallel for if (count * outputs * words > THREADED)
    for (i64 panel = 0; panel < count * panels; panel++)
        for (int slot = 0; slot < 2 * LANES; slot++) {
            uint32_t column[words], *to = packed + panel * words * 2 * LANES + slot;
            i64 within = panel % panels * LANES + slot % LANES,
                output = slot / LANES * half + within;
            if (within < half && output < outputs)
                make_column(m, codes, scales, panel / panels * outputs + output, column);
            else memset(column, 0, sizeof column);
            for (i64 word = 0; word < words; word++) to[word * 2 * LANES] = column[word];
        }
}
