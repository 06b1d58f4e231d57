/* The matmul: convert the activations for the weight format, then split panels among threads. */

#define ROW_BLOCK 128 /* rows that stay in cache while the weights stream past */
#define STREAMED_LEAD 2048 /* the prefetch distance of a streaming tile, in bytes */

enum { STORE, ADD, SWIGLU, GEGLU }; /* the epilogues, which must match matmuls.py */

/* Up to ROW_BLOCK consecutive rows, and the index of the stacked matrix to multiply them by. */
typedef struct {
    i64 first, rows, matrix;
} Block;

INLINE i64 stretch_inputs(int format) {
    if (has_groups(format)) return STRETCH;
    return format == INT8 || format == BFLOAT16_DOT ? DEPTH * per_word(format) : DEPTH;
}
INLINE i64 stretch_bytes(int format) {
    return has_groups(format) ? sizeof(GroupStretch) : sizeof(Stretch);
}

/* Quantize a stretch of activations to int8. int4 is calibrated, so one scale per stretch is
 * enough. The other formats may see huge outliers, and get one scale per group. */
static void round_groups(int format, const float *x, i64 count, GroupStretch *to) {
    int8_t *codes = (int8_t *)to->words;
    if (format == INT4) to->scales[0] = round_to_bytes(x, codes, count, 127, 0);
    for (i64 group = 0, k = 0; k < count; group++, k += GROUP) {
        float scale = 1;
        if (format != INT4)
            to->scales[group] = scale = round_to_bytes(x + k, codes + k, GROUP, 127, 0);
        int16_t low = 0, high = 0;
#pragma omp simd reduction(+ : low, high)
        for (int i = 0; i < GROUP / 2; i++) low += codes[k + i], high += codes[k + GROUP / 2 + i];
        if (parts_of(format) == 1) to->sums[group] = (low + high) * scale;
        else to->sums[2 * group] = low * scale, to->sums[2 * group + 1] = high * scale;
    }
}

/* Convert one row of activations to the tiles' layout, with a stride of `apart` bytes between its
 * stretches. */
static void prepare_row(int format, const float *x, i64 inputs, char *to, i64 apart) {
    int8_t codes[inputs] ALIGNED;
    float scale = format == INT8 ? rotate_and_round(x, codes, inputs, 127, ZERO_POINT) : 0;
    for (i64 k = 0, count; k < inputs; k += count, to += apart) {
        count = MIN(stretch_inputs(format), inputs - k);
        Stretch *stretch = (Stretch *)to;
        if (has_groups(format)) {
            round_groups(format, x + k, count, (GroupStretch *)to);
        } else if (format == INT8) {
            memcpy(stretch->words, codes + k, count);
            stretch->scale = scale;
        } else if (format == BFLOAT16_DOT) {
            if (count % 2) stretch->words[count / 2] = 0;
            write_row(BFLOAT16, x + k, stretch->words, count);
        } else {
            if (count % 2) stretch->values[count] = 0;
            memcpy(stretch->values, x + k, count * sizeof *x);
        }
    }
}

/* Each format's tiles get a separate function, so that no other code competes for registers. */
#define TILES(name, LAYOUT, Row)                                     \
    NOINLINE void name(int rows, const Tile *given) {                \
        Tile t = *given;                                             \
        t.x_row = sizeof(Row) / 4, t.x_step = 1;                     \
        tiles(LAYOUT, rows, t);                                      \
    }
#define TILES_OF(FORMAT) TILES(tiles_of_##FORMAT, FORMAT, Stretch)
#define PACKED_TILES_OF(FORMAT) TILES(tiles_of_##FORMAT, FORMAT, GroupStretch)
#define UNPACKED_TILES_OF(FORMAT) TILES(unpacked_##FORMAT, FORMAT | UNPACKED, GroupStretch)
TILES_OF(FLOAT32)
TILES_OF(BFLOAT16)
TILES_OF(FLOAT16)
TILES_OF(FP8)
TILES_OF(BFLOAT16_DOT)
TILES_OF(INT8)
PACKED_TILES_OF(INT4)
PACKED_TILES_OF(Q2)
PACKED_TILES_OF(Q3)
PACKED_TILES_OF(Q4)
PACKED_TILES_OF(Q5)
PACKED_TILES_OF(Q6)
PACKED_TILES_OF(Q8)
PACKED_TILES_OF(FP4)
PACKED_TILES_OF(TABLE3)
PACKED_TILES_OF(TABLE4)

/* Once they are unpacked, formats differ only in how they are summed. */
UNPACKED_TILES_OF(INT4)
UNPACKED_TILES_OF(Q6)
UNPACKED_TILES_OF(Q8)
#ifdef DOT
#define unpacked_Q3 unpacked_Q6
#define unpacked_Q4 unpacked_Q8
#define unpacked_Q5 unpacked_Q8
#define unpacked_TABLE3 unpacked_Q6
#else
UNPACKED_TILES_OF(Q3)
UNPACKED_TILES_OF(Q4)
UNPACKED_TILES_OF(Q5)
UNPACKED_TILES_OF(TABLE3)
#endif

typedef void Tiles(int rows, const Tile *t);

/* With a few rows, one tile dequantizes the weights as it streams them. With more rows, the weights
 * are dequantized once into an L1 buffer. The arithmetic is the same either way. */
INLINE void widening(const int format, Tiles *stream, Tiles *from_l1, int rows, Tile t) {
    if (rows <= STREAMED_ROWS) return stream(rows, &t);
    ints wide[2 * MAX(DEPTH, STRETCH / GROUP * 2 * CODE_WORDS)] ALIGNED;
    const int count = 2 * (has_groups(format) ? unpacked_words(format) : per_word(format));
    for (i64 step = 0; step < t.steps; step++)
        UNROLLED for (int i = 0; i < count; i++) {
            const ints *w = t.w + 2 * step * step_words(format) + i % 2;
            wide[step * count + i] = has_groups(format)
                                         ? plane_word(format, w, i / 2, *t.table)
                                         : (ints)widened(format, *w, i / 2);
        }
    t.w = wide;
    if (!has_groups(format)) t.steps *= per_word(format), t.pace /= per_word(format);
    from_l1(rows, &t);
}

/* Multiply the prepared rows `x` by one panel, into sums[rows][2]. */
static void multiply_panel(const Matrix *m, const ints *panel, const char *x, i64 apart, int rows,
                           floats *sums) {
    const int format = m->format, inputs = m->inputs;
    int steps = stretch_inputs(format) / step_inputs(format);
    int pace = 2 * (step_words(format) * steps + m->scale_words) * sizeof *panel / steps;
    Scales scales[2 * STRETCH / GROUP] ALIGNED;
    ints table ALIGNED = table_of(m);
    Tile t = {.x = x, .sums = sums, .pace = pace, .scales = scales, .table = &table};
    t.w = panel + 2 * header_words(format);
    for (int i = 0; i < 2 * rows; i++)
        sums[i] =
            (floats)(panel[2 * (format == INT8) + i % 2] * (format == INT8 ? -ZERO_POINT : 0));
    for (int left = CEIL_DIV((int)inputs, step_inputs(format)); left > 0; left -= steps) {
        t.steps = MIN(steps, left);
        t.ahead = (const char *)t.w + (rows <= STREAMED_ROWS ? STREAMED_LEAD : steps * pace);
        if (has_groups(format)) decode_scales(m, t.w, scales);
        t.w += 2 * m->scale_words;
        switch (format) {
        case FLOAT32: tiles_of_FLOAT32(rows, &t); break;
        case BFLOAT16: widening(BFLOAT16, tiles_of_BFLOAT16, tiles_of_FLOAT32, rows, t); break;
        case FLOAT16: widening(FLOAT16, tiles_of_FLOAT16, tiles_of_FLOAT32, rows, t); break;
        case FP8: widening(FP8, tiles_of_FP8, tiles_of_FLOAT32, rows, t); break;
        case BFLOAT16_DOT: tiles_of_BFLOAT16_DOT(rows, &t); break;
        case INT8: tiles_of_INT8(rows, &t); break;
        case INT4: widening(INT4, tiles_of_INT4, unpacked_INT4, rows, t); break;
        case Q2: widening(Q2, tiles_of_Q2, unpacked_Q3, rows, t); break;
        case Q3: widening(Q3, tiles_of_Q3, unpacked_Q3, rows, t); break;
        case Q4: widening(Q4, tiles_of_Q4, unpacked_Q4, rows, t); break;
        case Q5: widening(Q5, tiles_of_Q5, unpacked_Q5, rows, t); break;
        case Q6: widening(Q6, tiles_of_Q6, unpacked_Q6, rows, t); break;
        case Q8: widening(Q8, tiles_of_Q8, unpacked_Q8, rows, t); break;
        case FP4: widening(FP4, tiles_of_FP4, unpacked_Q6, rows, t); break;
        case TABLE3: widening(TABLE3, tiles_of_TABLE3, unpacked_TABLE3, rows, t); break;
        default: widening(TABLE4, tiles_of_TABLE4, unpacked_Q8, rows, t);
        }
        t.x = (const char *)t.x + apart, t.w += 2 * t.steps * step_words(format);
    }
    for (int i = 0; format == FP8 && i < 2 * rows; i++) sums[i] *= (floats)panel[i % 2];
    for (int i = 0; format == INT8 && i < 2 * rows; i++)
        sums[i] =
            to_floats((ints)sums[i]) * (floats)panel[i % 2] * ((const Stretch *)x)[i / 2].scale;
}

/* Apply the epilogue and write a panel's sums to y. With a gated epilogue, y is half as wide. */
INLINE void write_sums(const floats *sums, i64 rows, i64 panel, i64 outputs, int epilogue, float *y) {
    i64 half = half_of(outputs), column = panel * LANES;
    if (epilogue >= SWIGLU) {
        for (i64 row = 0; row < rows; row++)
            store(y + row * half + column, half - column,
                  gated(sums[2 * row], sums[2 * row + 1], epilogue == GEGLU));
        return;
    }
    for (int side = 0; side < 2; side++) {
        i64 count = (side ? outputs - half : half) - column;
        for (i64 row = 0; row < rows; row++) {
            float *out = y + row * outputs + side * half + column;
            floats sum = sums[2 * row + side];
            if (epilogue == ADD) sum += load(out, count, 0);
            store(out, count, sum);
        }
    }
}

/* Compute row n of y from row n of x, or from row `sources[n]` if `sources` is not NULL. The blocks
 * must cover y in order. */
static int multiply(const Matrix *m, const ints *packed, const float *x, const i64 *sources,
                    const Block *blocks, i64 count, int epilogue, float *y) {
    i64 rows = blocks[count - 1].first + blocks[count - 1].rows, bytes = stretch_bytes(m->format);
    i64 panels = panels_of(m->outputs), words = column_words(m);
    i64 width = epilogue >= SWIGLU ? half_of(m->outputs) : m->outputs, apart = rows * bytes;
    char *prepared; /* [stretch][row] */
    if (posix_memalign((void **)&prepared, 64,
                       CEIL_DIV(m->inputs, stretch_inputs(m->format)) * apart))
        return 0;
#pragma omp parallel if ((rows + 8) * m->inputs * m->outputs > 256 * THREADED)
    {
#pragma omp for
        for (i64 row = 0; row < rows; row++)
            prepare_row(m->format, x + (sources ? sources[row] : row) * m->inputs, m->inputs,
                        prepared + row * bytes, apart);
        /* A run of tasks is long enough for sequential reads, and short enough that a slow core
         * does not delay the others. */
        i64 run = CEIL_DIV(count * panels, 16 * omp_get_num_threads());
#pragma omp for schedule(dynamic, run) nowait
        for (i64 task = 0; task < count * panels; task++) {
            floats sums[2 * ROW_BLOCK] ALIGNED;
            Block block = blocks[task / panels];
            i64 panel = task % panels;
            multiply_panel(m, packed + (block.matrix * panels + panel) * words * 2,
                           prepared + block.first * bytes, apart, block.rows, sums);
            write_sums(sums, block.rows, panel, m->outputs, epilogue, y + block.first * width);
        }
    }
    free(prepared);
    return 1;
}

int linear(const Matrix *m, const ints *packed, const float *x, float *y, i64 epilogue, i64 rows) {
    i64 width = epilogue >= SWIGLU ? half_of(m->outputs) : m->outputs;
    for (i64 row = 0; row < rows; row += ROW_BLOCK) {
        Block block = {0, MIN(ROW_BLOCK, rows - row), 0};
        if (!multiply(m, packed, x + row * m->inputs, NULL, &block, 1, epilogue, y + row * width))
            return 0;
    }
    return 1;
}
