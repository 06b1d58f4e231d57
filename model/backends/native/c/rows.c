/* Row-wise operations: RMS norm, RoPE and SwiGLU. */

INLINE void norm_row(const float *x, const float *weight, float *y, i64 width, float eps) {
    float scale = 1 / sqrtf(inner_product(x, x, width) / width + eps);
#pragma omp simd
    for (i64 i = 0; i < width; i++) y[i] = x[i] * scale * weight[i];
}

void rms_norm(const float *x, const float *weight, float *y, i64 rows, i64 width, double eps) {
#pragma omp parallel for if (rows * width > THREADED)
    for (i64 row = 0; row < rows; row++)
        norm_row(x + row * width, weight, y + row * width, width, eps);
}

#define SINK_PAGE 1 /* must match spans.py */

/* Normalize each query and key head, apply half-split RoPE, and write K/V to the cache. Fresh K/V
 * are also rounded to the cache's dtype, so attention gets the same values from either source.
 *
 * `cos_sin` is [context][cos, sin][half]. `norms` holds `normed` weight vectors: for the queries,
 * the keys and the values, in that order. Return 0 if a position is past the context. */
int rope(float *qkv, const float *cos_sin, const float *norms, const i64 *positions,
         const i64 *slot_mapping, char *cache, i64 format, i64 rows, i64 heads, i64 kv_heads,
         i64 size, i64 pages, i64 context, i64 half, i64 normed, double eps) {
    i64 all_heads = heads + 2 * kv_heads, page_bytes = size * 4 / per_word(format);
    for (i64 row = 0; row < rows; row++)
        if (positions[row] >= context) return 0;
#pragma omp parallel for if (rows * all_heads * size > THREADED)
    for (i64 row = 0; row < rows; row++)
        for (i64 head = 0; head < all_heads; head++) {
            const float *cos = cos_sin + positions[row] * 2 * half, *sin = cos + half;
            float *x = qkv + (row * all_heads + head) * size, unkept[size];
            i64 part = (head >= heads) + (head >= heads + kv_heads);
            if (part < normed) norm_row(x, norms + part * size, x, size, eps);
            if (head < heads + kv_heads) {
#pragma omp simd
                for (i64 i = 0; i < half; i++) {
                    float first = x[i], second = x[i + half];
                    x[i] = first * cos[i] - second * sin[i];
                    x[i + half] = second * cos[i] + first * sin[i];
                }
            }
            if (head < heads || (slot_mapping[row] == SINK_PAGE && format == FLOAT32)) continue;
            void *page = cache + ((head - heads) * pages + slot_mapping[row]) * page_bytes;
            if (slot_mapping[row] == SINK_PAGE) page = unkept;
            write_row(format, x, page, size);
            if (format != FLOAT32) read_row(format, page, x, size);
        }
    return 1;
}

/* Compute y[rows][width] = gated(gate, up), from rows of [gate, up]. */
void swiglu(const float *gate_up, float *y, i64 rows, i64 width, i64 is_gelu) {
#pragma omp parallel for if (rows * width > THREADED / 2)
    for (i64 row = 0; row < rows; row++)
        for (i64 i = 0; i < width; i += LANES) {
            const float *in = gate_up + row * 2 * width + i;
            floats gate = load(in, width - i, 0), up = load(in + width, width - i, 0);
            store(y + row * width + i, width - i, gated(gate, up, is_gelu));
        }
}
