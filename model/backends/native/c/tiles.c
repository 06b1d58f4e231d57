/* The matmul microkernels. A tile multiplies a few rows by one stretch (a range of inputs) of one
 * panel, with its accumulators in registers.
 *
 * A diffusion step multiplies about 32 rows by every weight. General libraries first wait for the
 * weights and then compute. These tiles prefetch the next stretch while they multiply the current
 * one. */

#define DEPTH (2048 / LANES) /* words in a stretch, which stays in L1 while the tiles use it */
#define MAX_TILE_ROWS 8
#define STREAMED_ROWS 4      /* up to this many rows, a tile dequantizes as it reads */

/* These two hold one row's activations for one stretch. */
typedef struct {
    union {
        float values[DEPTH];
        int32_t words[DEPTH];
    };
    float scale; /* of the whole row, in int8 */
} ALIGNED Stretch;

typedef struct {
    int32_t words[STRETCH / 4];
    float scales[STRETCH / GROUP];   /* per group. int4 uses the first for all groups */
    float sums[2 * STRETCH / GROUP]; /* activation sums per group or half; of codes in int4 */
} GroupStretch;

typedef struct {
    const void *x;
    i64 x_row, x_step; /* strides in words, between rows and between inputs */
    const ints *w;     /* [word][2] */
    i64 steps;         /* words of a column, or its groups */
    floats *sums;      /* [row][2], which the tile adds to; in int8 they are integers */
    const char *ahead; /* each step prefetches `pace` more bytes from here */
    i64 pace;
    const Scales *scales; /* of this stretch, by group or half */
    const ints *table;    /* for `look_up` */
} Tile;

INLINE void fetch(const char *ahead, const int bytes) {
    UNROLLED for (int line = 0; line < bytes; line += 64) __builtin_prefetch(ahead + line);
}

/* Prefetch for one step. A short tile may be the only tile, and then must prefetch all of the
 * step's bytes. Taller tiles divide them. */
INLINE void fetch_for(const int rows, const int words, const char *ahead) {
    fetch(ahead, words * sizeof(ints) * (rows <= STREAMED_ROWS ? 2 : 1));
}

INLINE void float_tile(const int format, const int rows, Tile t) {
    floats sums[MAX_TILE_ROWS][2] = {0};
    /* Do not unroll this loop: gcc then spills the sums, and the matmul takes 1.5x as long. */
    for (i64 k = 0; k < t.steps; k++) {
        fetch_for(rows, 1, t.ahead + k * t.pace);
#ifdef DOT_BFLOAT16
        if (format == BFLOAT16_DOT) {
            UNROLLED for (int r = 0; r < rows; r++) {
                ints x = splat_word(((const int32_t *)t.x)[r * t.x_row + k]);
                sums[r][0] = (floats)DOT_BFLOAT16(sums[r][0], x, t.w[2 * k]);
                sums[r][1] = (floats)DOT_BFLOAT16(sums[r][1], x, t.w[2 * k + 1]);
            }
            continue;
        }
#endif
        UNROLLED for (int part = 0; part < per_word(format); part++) {
            const float *x = (const float *)t.x + (k * per_word(format) + part) * t.x_step;
            floats first = widened(format, t.w[2 * k], part);
            floats second = widened(format, t.w[2 * k + 1], part);
            UNROLLED for (int r = 0; r < rows; r++)
                sums[r][0] += x[r * t.x_row] * first, sums[r][1] += x[r * t.x_row] * second;
        }
    }
    UNROLLED for (int i = 0; i < 2 * rows; i++) t.sums[i] += sums[i / 2][i % 2];
}

INLINE void int8_tile(const int rows, Tile t) {
    ints sums[MAX_TILE_ROWS][2];
    UNROLLED for (int i = 0; i < 2 * rows; i++) sums[i / 2][i % 2] = (ints)t.sums[i];
    for (i64 k = 0; k < t.steps; k += 2) {
        fetch_for(rows, 2, t.ahead + k * t.pace);
        const ints *w = t.w + 2 * k;
        UNROLLED for (int r = 0; r < rows; r++) {
            const int32_t *x = (const int32_t *)t.x + r * t.x_row + k;
            ints x0 = splat_word(x[0]), x1 = splat_word(x[1]);
            UNROLLED for (int side = 0; side < 2; side++) {
                sums[r][side] = add_two_dots(sums[r][side], x0, w[side], x1, w[2 + side]);
                PIN(sums[r][side]);
            }
        }
    }
    UNROLLED for (int i = 0; i < 2 * rows; i++) t.sums[i] = (floats)sums[i / 2][i % 2];
}

/* A run of words is summed exactly, in integers, before it is scaled. Without DOT the sums must fit
 * in 16 bits. So wider codes use shorter runs, and 8-bit codes are split into two 4-bit planes. */
#ifdef DOT
INLINE int run_words(int format) { return CODE_WORDS / parts_of(format); }
INLINE int planes_of(int format) { return 1; }
#else
INLINE int run_words(int format) {
    if (format == TABLE3) return 1;
    if (format == Q6 || format == FP4) return 2;
    return format == Q5 ? 4 : CODE_WORDS / parts_of(format);
}
INLINE int planes_of(int format) { return format == Q8 || format == TABLE4 ? 2 : 1; }
#endif

/* An unpacked group has each plane's words in turn. */
INLINE int unpacked_words(int format) { return CODE_WORDS * planes_of(format); }

/* Return word `k` of an unpacked group, from a group in any layout. */
INLINE ints plane_word(const int layout, const ints *w, const int k, ints table) {
    if (layout & UNPACKED) return w[2 * k];
    ints codes = four_codes(layout, w, k % CODE_WORDS, table);
    if (planes_of(layout) == 2) codes = codes >> 4 * (k / CODE_WORDS) & 0x0f0f0f0f;
    return codes;
}

/* Accumulate the products of one run of a group, starting at word `first`. */
INLINE void add_run(const int layout, const int rows, Tile t, const ints *w, i64 group,
                    const int first, floats sums[][2]) {
    const int format = layout & ~UNPACKED, parts = parts_of(format);
    const int part = first * parts / CODE_WORDS, is_new = first * parts % CODE_WORDS == 0;
    const GroupStretch *x = t.x;
    ints total[MAX_TILE_ROWS][2] = {0};
    UNROLLED for (int plane = 0; plane < planes_of(format); plane++) {
        ints partial[MAX_TILE_ROWS][2] = {0}, codes[2];
        UNROLLED for (int k = first; k < first + run_words(format); k++) {
            UNROLLED for (int side = 0; side < 2; side++) {
                codes[side] = plane_word(layout, w + side, plane * CODE_WORDS + k, *t.table);
                PIN(codes[side]);
            }
            UNROLLED for (int r = 0; r < rows; r++) {
                ints four = splat_word(x[r].words[group * CODE_WORDS + k]);
                UNROLLED for (int side = 0; side < 2; side++) {
                    partial[r][side] = dot(partial[r][side], codes[side], four);
                    PIN(partial[r][side]);
                }
            }
        }
        UNROLLED for (int i = 0; i < 2 * rows; i++)
            total[i / 2][i % 2] += whole(partial[i / 2][i % 2]) << 4 * plane;
        /* Or gcc keeps the first plane's activations for the second, and spills them. */
        if (planes_of(format) == 2) __asm__("" : "+r"(x));
    }
    UNROLLED for (int i = 0; i < 2 * rows; i++) {
        const int r = i / 2, side = i % 2;
        floats scale = t.scales[group * parts + part].scale[side];
        floats lowest = t.scales[group * parts + part].lowest[side];
        floats sum = to_floats(total[r][side]);
        if (format != INT4) sum *= x[r].scales[group];
        sums[r][side] += sum * scale;
        if (is_new) sums[r][side] += x[r].sums[group * parts + part] * lowest;
    }
}

INLINE void group_tile(const int layout, const int rows, Tile t) {
    const int format = layout & ~UNPACKED;
    const int words = layout & UNPACKED ? unpacked_words(format) : step_words(format);
    floats sums[MAX_TILE_ROWS][2] = {0};
    for (i64 group = 0; group < t.steps; group++) {
        fetch(t.ahead + group * t.pace, (layout & UNPACKED ? 2 : words + 1) * 2 * sizeof(ints));
        UNROLLED for (int first = 0; first < CODE_WORDS; first += run_words(format))
            add_run(layout, rows, t, t.w + group * 2 * words, group, first, sums);
    }
    const GroupStretch *x = t.x;
    UNROLLED for (int i = 0; i < 2 * rows; i++)
        t.sums[i] += sums[i / 2][i % 2] * (format == INT4 ? x[i / 2].scales[0] : 1);
}

/* Return how many rows of accumulators fit in the registers along with the operands. */
INLINE int tile_rows(const int format) {
    if (format == FLOAT32 || format == BFLOAT16_DOT) return REGISTERS == 32 ? 8 : 6;
    if (format == INT8) return REGISTERS == 32 ? 8 : 4;
    if (format & UNPACKED) return REGISTERS == 32 ? 6 : 4;
    return STREAMED_ROWS;
}

INLINE void tile(const int format, const int rows, Tile t) {
    if (rows > tile_rows(format)) return; /* lets the compiler drop unused heights */
    if (format == INT8) int8_tile(rows, t);
    else if (has_groups(format)) group_tile(format, rows, t);
    else float_tile(format, rows, t);
}

/* Cover any number of rows with tiles of nearly equal height. Each height is compiled separately.
 * The tiles divide the prefetch of `t.pace` bytes per step among themselves. */
INLINE void tiles(const int format, int rows, Tile t) {
    int count = CEIL_DIV(rows, tile_rows(format)), least = rows / count, taller = rows % count;
    t.pace = CEIL_DIV((int)t.pace, count);
    for (int n = 0; n < count; n++) {
        int height = least + (n < taller);
        switch (height) {
        case 1: tile(format, 1, t); break;
        case 2: tile(format, 2, t); break;
        case 3: tile(format, 3, t); break;
        case 4: tile(format, 4, t); break;
        case 5: tile(format, 5, t); break;
        case 6: tile(format, 6, t); break;
        case 7: tile(format, 7, t); break;
        default: tile(format, 8, t);
        }
        t.x = (const int32_t *)t.x + height * t.x_row;
        t.sums += 2 * height, t.ahead += t.pace * t.steps;
    }
}
