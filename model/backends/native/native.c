/* Float32 CPU kernels, compiled for the host at load time.
 *
 * A diffusion step multiplies about 32 rows by every weight. General libraries first wait for
 * the weights and then compute; here the next weights are fetched while the present ones are
 * multiplied. Every output is summed in one fixed order, so a row's result does not depend on
 * the rows beside it or on the number of threads. */

#include <float.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(LANES) /* tests build the other widths too */
#elif defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#define PANEL (2 * LANES) /* columns of a tile */
#define TILE_ROWS 6       /* 12 sums, 2 weights and 1 input fit AVX2's 16 registers */
#define ROW_BLOCK 96      /* input rows that stay in cache while the weights stream past */
#define DEPTH 288         /* weight rows that stay in L1 while the tiles use them */
#define THREADED 16384    /* values below which waking the other threads costs more */

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

i64 panel_width(void) { return PANEL; }

INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats pick(ints when, floats a, floats b) {
    return (floats)((when & (ints)a) | (~when & (ints)b));
}
INLINE floats larger(floats a, floats b) { return pick(a > b, a, b); }

/* e^x for x <= 0, as 2^n times a Taylor series of the remainder. */
INLINE floats exp_negative(floats x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves n in the low bits */
    floats shifted = x * 1.44269504f + rounder, n = shifted - rounder;
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2, in two parts */
    floats r2 = r * r; /* in pairs, for a shorter chain of dependent steps */
    floats high = (r * (1.0f / 5040) + 1.0f / 720) * r2 + (r * (1.0f / 120) + 1.0f / 24);
    floats series = (high * r2 + (r * (1.0f / 6) + 0.5f)) * r2 + (r + 1.0f);
    return pick(x < -80.0f, splat(0), series * (floats)(((ints)shifted + 127) << 23));
}

/* ---- Matrix products ---------------------------------------------------------------------- */

/* y[rows][PANEL] (+)= x[rows][depth] w[depth][PANEL], prefetching `pace` bytes for each k. */
INLINE void tile(const int rows, const float *x, i64 x_row, i64 x_depth, const floats *w,
                 i64 depth, float *y, i64 y_row, int add, const char *ahead, i64 pace) {
    floats sums[TILE_ROWS][2] = {{{0}}};
    /* Not unrolled: gcc then spills sums to memory, and the product takes half as long again. */
    for (i64 k = 0; k < depth; k++) {
        __builtin_prefetch(ahead + k * pace);
        for (int r = 0; r < rows; r++) {
            float input = x[r * x_row + k * x_depth];
            sums[r][0] += input * w[2 * k];
            sums[r][1] += input * w[2 * k + 1];
        }
    }
    for (int r = 0; r < rows; r++) {
        static const floats zeros[2];
        floats *out = (floats *)(y + r * y_row);
        const floats *before = add ? out : zeros;
        out[0] = before[0] + sums[r][0];
        out[1] = before[1] + sums[r][1];
    }
}

/* As `tile`, for any number of rows: in tiles of nearly equal height, each compiled for its own.
 * The tiles share out the prefetch of `bytes` for each k. */
static __attribute__((noinline)) void product(i64 rows, const float *x, i64 x_row, i64 x_depth,
                                              const floats *w, i64 depth, float *y, i64 y_row,
                                              int add, const char *ahead, i64 bytes) {
    int tiles = CEIL_DIV((int)rows, TILE_ROWS), pace = CEIL_DIV((int)bytes, tiles);
    int least = (int)rows / tiles, taller = (int)rows % tiles;
    for (int t = 0; t < tiles; t++) {
        int height = least + (t < taller);
#define TILE(n) tile(n, x, x_row, x_depth, w, depth, y, y_row, add, ahead, pace)
        switch (height) {
        case 1: TILE(1); break;
        case 2: TILE(2); break;
        case 3: TILE(3); break;
        case 4: TILE(4); break;
        case 5: TILE(5); break;
        default: TILE(6);
        }
        x += height * x_row, y += height * y_row, ahead += pace * depth;
    }
}

enum { FLOAT32, BFLOAT16, INT4 };
#define GROUP 32 /* int4 inputs that share a scale. It divides DEPTH. */

/* `depth` rows of a panel in float32. In bfloat16, a word holds the columns j and j + LANES. In
 * int4, a column has for each group a word of bfloat16 (scale, offset) and then words of 8 codes. */
INLINE const floats *widen(const ints *stored, i64 format, i64 depth, floats *widened) {
    if (format == FLOAT32) return (const floats *)stored;
    for (i64 k = 0; format == BFLOAT16 && k < depth; k++) {
        widened[2 * k] = (floats)(stored[k] << 16);
        widened[2 * k + 1] = (floats)(stored[k] & ~0xffff);
    }
    for (i64 k = 0; format == INT4 && k < depth; k += GROUP, stored += 2 * (1 + GROUP / 8))
        for (int half = 0; half < 2; half++) {
            floats scale = (floats)(stored[half] << 16);
            floats lowest = (floats)(stored[half] & ~0xffff) - 8 * scale;
#pragma GCC unroll 32
            for (int i = 0; i < GROUP; i++) {
                ints code = stored[2 * (1 + i / 8) + half] >> 4 * (i % 8) & 15;
                floats level = __builtin_convertvector(code, floats);
                widened[2 * (k + i) + half] = level * scale + lowest;
            }
        }
    return widened;
}

/* y[rows][outputs] (+)= x[rows][inputs] times weights packed as [panel][input][PANEL]. */
void linear(const float *x, const char *weights, i64 format, float *y, i64 add, i64 rows,
            i64 inputs, i64 outputs) {
    i64 bits = format == FLOAT32 ? 32 : format == BFLOAT16 ? 16 : 4 + 32 / GROUP;
    i64 bytes = PANEL * bits / 8;
#pragma omp parallel if (rows * inputs * outputs > 16 * THREADED)
    for (i64 row = 0; row < rows; row += ROW_BLOCK) {
#pragma omp for schedule(guided) nowait
        for (i64 panel = 0; panel < outputs / PANEL; panel++)
            for (i64 k = 0; k < inputs; k += DEPTH) {
                floats widened[2 * DEPTH] __attribute__((aligned(64)));
                i64 depth = MIN(DEPTH, inputs - k);
                const char *stored = weights + (panel * inputs + k) * bytes;
                product(MIN(ROW_BLOCK, rows - row), x + row * inputs + k, inputs, 1,
                        widen((const ints *)stored, format, depth, widened), depth,
                        y + row * outputs + panel * PANEL, outputs, add || k,
                        stored + depth * bytes, bytes);
            }
    }
}

/* Copy rows of an unquantized packed matrix out, in float32. Returns 0 if one does not exist. */
int read_rows(const uint32_t *weights, const i64 *ids, uint32_t *rows, i64 format, i64 count,
              i64 inputs, i64 outputs) {
    i64 words = format == FLOAT32 ? PANEL : LANES;
    for (i64 row = 0; row < count; row++) {
        if (ids[row] < 0 || ids[row] >= outputs) return 0;
        const uint32_t *column = weights + ids[row] / PANEL * inputs * words + ids[row] % words;
        int shift = format == BFLOAT16 && ids[row] % PANEL < LANES ? 16 : 0;
        uint32_t bits = format == BFLOAT16 ? 0xffff0000 : 0xffffffff;
        for (i64 k = 0; k < inputs; k++) rows[row * inputs + k] = column[k * words] << shift & bits;
    }
    return 1;
}

#ifdef __AVX2__
#include "native_int8.c"
#endif

/* ---- Row by row --------------------------------------------------------------------------- */

INLINE void norm_row(const float *x, const float *weight, float *y, i64 width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (i64 i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / width + eps);
#pragma omp simd
    for (i64 i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

void rms_norm(const float *x, const float *weight, float *y, i64 rows, i64 width, double eps) {
#pragma omp parallel for if (rows * width > THREADED)
    for (i64 row = 0; row < rows; row++)
        norm_row(x + row * width, weight, y + row * width, width, eps);
}

#define SINK_PAGE 1 /* as in spans.py */

/* Norm each query and key head, apply half-split RoPE to it, and store the K/V that are kept.
 * `cos_sin` is [context][cos, sin][half]. Returns 0 if a position is past the context. */
int rope(float *qkv, const float *cos_sin, const float *norms, const i64 *positions,
         const i64 *stores, float *cache, i64 rows, i64 heads, i64 kv_heads, i64 size, i64 pages,
         i64 context, i64 half, double eps) {
    i64 all_heads = heads + 2 * kv_heads;
    for (i64 row = 0; row < rows; row++)
        if (positions[row] >= context) return 0;
#pragma omp parallel for if (rows * all_heads * size > THREADED)
    for (i64 row = 0; row < rows; row++)
        for (i64 head = 0; head < all_heads; head++) {
            const float *cos = cos_sin + positions[row] * 2 * half, *sin = cos + half;
            float *x = qkv + (row * all_heads + head) * size;
            if (head < heads + kv_heads) {
                if (norms) norm_row(x, norms + (head >= heads) * size, x, size, eps);
#pragma omp simd
                for (i64 i = 0; i < half; i++) {
                    float first = x[i], second = x[i + half];
                    x[i] = first * cos[i] - second * sin[i];
                    x[i + half] = second * cos[i] + first * sin[i];
                }
            }
            if (head >= heads && stores[row] != SINK_PAGE)
                memcpy(cache + ((head - heads) * pages + stores[row]) * size, x, size * sizeof *x);
        }
    return 1;
}

/* y[rows][width] = silu(gate) * up, from rows of [gate, up]. LANES divides `width`. */
void swiglu(const float *gate_up, float *y, i64 rows, i64 width) {
#pragma omp parallel for if (rows * width > THREADED / 2)
    for (i64 row = 0; row < rows; row++)
        for (i64 i = 0; i < width; i += LANES) {
            const float *in = gate_up + row * 2 * width + i;
            floats gate = *(const floats *)in, up = *(const floats *)(in + width);
            floats e = exp_negative(pick(gate < 0, gate, -gate));
            *(floats *)(y + row * width + i) = gate * pick(gate < 0, e, splat(1)) / (1 + e) * up;
        }
}

/* ---- Attention ---------------------------------------------------------------------------- */

#define KEY_BLOCK 96
#define TASK_PANELS 4 /* panels of queries that share one copy of a block of keys */

typedef struct { /* as `Extent` in batch.py */
    i64 row, rows, start, stop, table, keys, is_masked, first_wanted, end_wanted;
} Span;

typedef struct {
    const float *qkv;   /* [row][heads + 2 kv_heads][size] */
    const float *cache; /* [k, v][kv_heads][page][size] */
    float *out;         /* [row][heads][size] */
    const i64 *floors, *seen, *tables;
    i64 heads, kv_heads, size, pages, window;
} Attention;

INLINE const float *fresh(const Attention *a, i64 row, i64 head) {
    return a->qkv + (row * (a->heads + 2 * a->kv_heads) + head) * a->size;
}
INLINE const float *cached(const Attention *a, const Span *span, i64 key, i64 kv_head) {
    return a->cache + (kv_head * a->pages + a->tables[span->table + key]) * a->size;
}

/* Online softmax attention for up to TASK_PANELS * PANEL queries of one span and K/V head.
 * Queries lie along the vectors, so both products are `product`, and no sum crosses lanes. */
static void attend_task(const Attention *a, const Span *span, i64 kv_head, i64 first, i64 count) {
    i64 size = a->size, group = a->heads / a->kv_heads;
    i64 panels = CEIL_DIV(count, PANEL);
    float queries[panels][size][PANEL], sums[panels][size][PANEL];
    float lowest[panels * PANEL], seen[panels * PANEL]; /* a query sees the keys between these */
    float kv[2][KEY_BLOCK][size], scale = 1 / sqrtf(size);
    floats scores[KEY_BLOCK][2], top[panels][2], total[panels][2];

    for (i64 q = 0; q < panels * PANEL; q++) {
        i64 query = first + MIN(q, count - 1); /* spare lanes repeat the last query */
        i64 row = span->row + query / group;
        const float *in = fresh(a, row, kv_head * group + query % group);
        for (i64 i = 0; i < size; i++) queries[q / PANEL][i][q % PANEL] = in[i] * scale;
        lowest[q] = a->window && a->floors[row] >= a->window ? a->floors[row] - a->window + 1 : 0;
        seen[q] = a->seen[row];
    }
    memset(sums, 0, sizeof sums);
    memset(total, 0, sizeof total);
    for (i64 p = 0; p < panels; p++) top[p][0] = top[p][1] = splat(-FLT_MAX);

    for (i64 key = lowest[0], end = seen[count - 1], keys; key < end; key += keys) {
        keys = MIN(KEY_BLOCK - key % KEY_BLOCK, end - key);
        for (i64 side = 0; side < 2; side++)
            for (i64 j = 0; j < keys; j++) {
                i64 at = key + j, head = side * a->kv_heads + kv_head;
                const float *in = at >= span->start && at < span->stop
                                      ? fresh(a, span->row + at - span->start, a->heads + head)
                                      : cached(a, span, at, head);
                for (i64 i = 0; i < size; i += LANES)
                    *(floats *)&kv[side][j][i] = *(const floats *)(in + i);
            }
        /* Pages are seldom in the CPU's cache and mostly consecutive, so the products fetch on
         * from the next block's first. */
        i64 next = MIN(key + keys, end - 1);
        const char *next_keys = (const char *)cached(a, span, next, kv_head);
        const char *next_values = (const char *)cached(a, span, next, a->kv_heads + kv_head);
        for (i64 p = 0; p < panels; p++) {
            product(keys, kv[0][0], size, 1, (floats *)queries[p], size, (float *)scores, PANEL,
                    0, next_keys, 4 * KEY_BLOCK);
            for (i64 j = 0; (span->is_masked || a->window) && j < keys; j++)
                for (int half = 0; half < 2; half++) {
                    ints visible = (((floats *)seen)[2 * p + half] > (float)(key + j)) &
                                   (((floats *)lowest)[2 * p + half] <= (float)(key + j));
                    scores[j][half] = pick(visible, scores[j][half], splat(-INFINITY));
                }
            floats best[2] = {top[p][0], top[p][1]};
            for (i64 j = 0; j < keys; j++)
                best[0] = larger(best[0], scores[j][0]), best[1] = larger(best[1], scores[j][1]);
            for (int half = 0; half < 2; half++) {
                floats fade = exp_negative(top[p][half] - best[half]), sum = total[p][half] * fade;
                for (i64 j = 0; j < keys; j++)
                    sum += scores[j][half] = exp_negative(scores[j][half] - best[half]);
                for (i64 i = 0; i < size; i++) ((floats *)sums[p][i])[half] *= fade;
                top[p][half] = best[half], total[p][half] = sum;
            }
            product(size, kv[1][0], 1, size, scores[0], keys, sums[p][0], PANEL, 1, next_values,
                    4 * size);
        }
    }
    for (i64 q = 0; q < count; q++) {
        i64 row = span->row + (first + q) / group, head = kv_head * group + (first + q) % group;
        float *out = a->out + (row * a->heads + head) * size, share = 1 / ((float *)total)[q];
        for (i64 i = 0; i < size; i++) out[i] = sums[q / PANEL][i][q % PANEL] * share;
    }
}

/* Attention for every span of a pass, reading the pages in place. LANES divides `size`. */
void attend(const float *qkv, const float *cache, float *out, const i64 *floors, const i64 *seen,
            const Span *spans, const i64 *tables, i64 span_count, i64 heads, i64 kv_heads, i64 size,
            i64 pages, i64 window, i64 only_wanted) {
    const Attention a = {qkv, cache, out, floors, seen, tables, heads, kv_heads, size, pages, window};
#pragma omp parallel
    for (const Span *span = spans; span < spans + span_count; span++) {
        i64 group = heads / kv_heads, first = only_wanted ? span->first_wanted * group : 0;
        i64 queries = (only_wanted ? span->end_wanted : span->rows) * group - first;
        i64 tasks = CEIL_DIV(queries, TASK_PANELS * PANEL);
        i64 each = CEIL_DIV(queries, tasks * PANEL) * PANEL; /* so that the tasks are alike */
#pragma omp for schedule(dynamic) nowait
        for (i64 task = 0; task < tasks * kv_heads; task++) {
            i64 done = task / kv_heads * each;
            attend_task(&a, span, task % kv_heads, first + done, MIN(each, queries - done));
        }
    }
}
