/* Paged attention. It reads the KV cache in place, in key blocks that begin at fixed positions. */

#define PANEL (2 * LANES) /* queries per matmul */
#define KEY_BLOCK 96
#define TASK_PANELS 4 /* panels of queries that share one copy of a block of keys */

typedef struct { /* must match `Extent` in batch.py */
    i64 row, rows, start, stop, table, keys, is_masked, first_wanted, end_wanted;
} Span;

typedef struct {
    const float *qkv;  /* [row][heads + 2 kv_heads][size] */
    const char *cache; /* [k, v][kv_heads][page][size], in `format` */
    float *out;        /* [row][heads][size] */
    const i64 *block_start, *kv_end, *tables;
    i64 format, page_bytes, heads, kv_heads, size, pages, window;
    float scale; /* of the scores */
} Attention;

INLINE const float *fresh(const Attention *a, i64 row, i64 head) {
    return a->qkv + (row * (a->heads + 2 * a->kv_heads) + head) * a->size;
}
INLINE const char *cached(const Attention *a, const Span *span, i64 key, i64 kv_head) {
    return a->cache + (kv_head * a->pages + a->tables[span->table + key]) * a->page_bytes;
}

/* Add the matmul of x[rows][depth] and w[depth][PANEL] to `sums`. Meanwhile, prefetch `pace` bytes
 * per input, starting at `ahead`. */
NOINLINE void matmul(i64 rows, const float *x, i64 x_row, i64 x_step, const void *w, i64 depth,
                      void *sums, const char *ahead, i64 pace) {
    tiles(FLOAT32, rows, (Tile){x, x_row, x_step, w, depth, sums, ahead, pace});
}

/* Compute online softmax attention for up to TASK_PANELS * PANEL queries of one span and K/V head.
 * Each SIMD lane holds one query, so `matmul` computes both the scores and the weighted values, and
 * no reduction crosses lanes. */
static void attend_task(const Attention *a, const Span *span, i64 kv_head, i64 first, i64 count) {
    i64 size = a->size, group = a->heads / a->kv_heads;
    i64 panels = CEIL_DIV(count, PANEL);
    float queries[panels][size][PANEL] ALIGNED, sums[panels][size][PANEL] ALIGNED;
    float lowest[panels * PANEL], kv_end[panels * PANEL]; /* each query's range of visible keys */
    float kv[2][KEY_BLOCK][size] ALIGNED, scale = a->scale;
    floats scores[KEY_BLOCK][2] ALIGNED, top[panels][2], total[panels][2];

    for (i64 q = 0; q < panels * PANEL; q++) {
        i64 query = first + MIN(q, count - 1); /* padding lanes repeat the last query */
        i64 row = span->row + query / group;
        const float *in = fresh(a, row, kv_head * group + query % group);
        for (i64 i = 0; i < size; i++) queries[q / PANEL][i][q % PANEL] = in[i] * scale;
        lowest[q] =
            a->window && a->block_start[row] >= a->window ? a->block_start[row] - a->window + 1 : 0;
        kv_end[q] = a->kv_end[row];
    }
    memset(sums, 0, sizeof sums);
    memset(total, 0, sizeof total);
    for (i64 p = 0; p < panels; p++) top[p][0] = top[p][1] = splat(-FLT_MAX);

    for (i64 key = lowest[0], end = kv_end[count - 1], keys; key < end; key += keys) {
        keys = MIN(KEY_BLOCK - key % KEY_BLOCK, end - key);
        for (i64 side = 0; side < 2; side++)
            for (i64 j = 0; j < keys; j++) {
                i64 at = key + j, head = side * a->kv_heads + kv_head;
                if (at >= span->start && at < span->stop)
                    read_row(FLOAT32, fresh(a, span->row + at - span->start, a->heads + head),
                             kv[side][j], size);
                else read_row(a->format, cached(a, span, at, head), kv[side][j], size);
            }
        /* Pages are seldom in the CPU cache but are mostly consecutive, so the matmuls prefetch
         * sequentially from the next block's first page. */
        i64 next = MIN(key + keys, end - 1);
        const char *next_keys = cached(a, span, next, kv_head);
        const char *next_values = cached(a, span, next, a->kv_heads + kv_head);
        for (i64 p = 0; p < panels; p++) {
            memset(scores, 0, keys * sizeof *scores);
            matmul(keys, kv[0][0], size, 1, queries[p], size, scores, next_keys,
                    KEY_BLOCK * a->page_bytes / size);
            for (i64 j = 0; (span->is_masked || a->window) && j < keys; j++)
                for (int half = 0; half < 2; half++) {
                    ints visible = (((floats *)kv_end)[2 * p + half] > (float)(key + j)) &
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
            matmul(size, kv[1][0], 1, size, scores, keys, sums[p], next_values, a->page_bytes);
        }
    }
    for (i64 q = 0; q < count; q++) {
        i64 row = span->row + (first + q) / group, head = kv_head * group + (first + q) % group;
        float *out = a->out + (row * a->heads + head) * size, share = 1 / ((float *)total)[q];
        for (i64 i = 0; i < size; i++) out[i] = sums[q / PANEL][i][q % PANEL] * share;
    }
}

/* Compute attention for every span of a pass. */
void attend(const float *qkv, const char *cache, float *out, const i64 *block_start,
            const i64 *kv_end, const Span *spans, const i64 *tables, i64 format, i64 span_count,
            i64 heads, i64 kv_heads, i64 size, i64 pages, i64 window, i64 only_wanted,
            double scale) {
    const Attention a = {qkv, cache, out, block_start, kv_end, tables, format,
                         size * 4 / per_word(format), heads, kv_heads, size, pages, window,
                         scale ?: 1 / sqrtf(size)};
    i64 group = heads / kv_heads, all_panels = 0, products = 0;
    for (const Span *span = spans; span < spans + span_count; span++) {
        i64 panels = CEIL_DIV(span->rows * group, PANEL) * kv_heads;
        all_panels += panels, products += panels * PANEL * span->keys * size;
    }
    /* With many cores, it is better to copy the keys more often than to leave some cores idle. */
    i64 task_panels = MAX(1, MIN(TASK_PANELS, all_panels / (2 * omp_get_max_threads())));
#pragma omp parallel if (products > 128 * THREADED)
    for (const Span *span = spans; span < spans + span_count; span++) {
        i64 first = only_wanted ? span->first_wanted * group : 0;
        i64 queries = (only_wanted ? span->end_wanted : span->rows) * group - first;
        i64 tasks = CEIL_DIV(queries, task_panels * PANEL);
        i64 each = CEIL_DIV(queries, tasks * PANEL) * PANEL; /* balances the tasks */
#pragma omp for schedule(dynamic) nowait
        for (i64 task = 0; task < tasks * kv_heads; task++) {
            i64 done = task / kv_heads * each;
            attend_task(&a, span, task % kv_heads, first + done, MIN(each, queries - done));
        }
    }
}
