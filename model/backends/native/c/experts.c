/* A layer's MoE experts run as two grouped matmuls. Each block holds rows routed to one expert. */

/* Return the argmax and set that score to -inf. The index is valid even with NaNs. */
static i64 take_best(float *scores, i64 count) {
    i64 best = 0;
    for (i64 i = 1; i < count; i++)
        if (scores[i] > scores[best]) best = i;
    scores[best] = -INFINITY;
    return best;
}

/* Mask all but the `kept` best groups. A group's score is the sum of its top two. */
static void keep_best_groups(float *ranks, i64 count, i64 groups, i64 kept) {
    i64 size = count / groups;
    float totals[groups], copy[count];
    memcpy(copy, ranks, sizeof copy);
    for (i64 first = 0; first < count; first += size) {
        totals[first / size] = ranks[first + take_best(copy + first, size)];
        totals[first / size] += ranks[first + take_best(copy + first, size)];
    }
    memcpy(copy, ranks, sizeof copy);
    for (i64 i = 0; i < count; i++) ranks[i] = -INFINITY;
    for (i64 n = 0; n < kept; n++) {
        i64 first = take_best(totals, groups) * size;
        memcpy(ranks + first, copy + first, size * sizeof *ranks);
    }
}

typedef struct {
    const float *router, *bias; /* without a bias, the scores are a softmax */
    const float *gains;         /* per expert, or NULL */
    const i64 *positions;       /* of the rows, for a router that has a capacity */
    i64 count, active, groups, active_groups, capacity, block_size, is_normalized;
    float scale;
} Routing;

static float sigmoid_of(float logit) { return 1 / (1 + expf(-logit)); }

/* Route one row from its router logits, like `route` in torch/backend.py. If `is_admitted` is not
 * NULL, choose only among those experts. */
static void choose(Routing r, const float *logits, const char *is_admitted, float *weights,
                   i64 *chosen) {
    float scores[r.count], ranks[r.count], top = logits[0], total = 0, chosen_total = 1e-20f;
    for (i64 i = 1; i < r.count; i++) top = MAX(logits[i], top);
    for (i64 i = 0; i < r.count; i++) {
        total += scores[i] = r.bias ? sigmoid_of(logits[i]) : expf(logits[i] - top);
        ranks[i] = scores[i] + (r.bias ? r.bias[i] : 0);
        if (is_admitted && !is_admitted[i]) ranks[i] = -INFINITY;
    }
    if (r.bias && !is_admitted) keep_best_groups(ranks, r.count, r.groups, r.active_groups);
    for (i64 n = 0; n < r.active; n++)
        chosen_total += scores[chosen[n] = take_best(ranks, r.count)];
    float factor = r.scale / (r.is_normalized ? chosen_total : r.bias ? 1 : total);
    for (i64 n = 0; n < r.active; n++)
        weights[n] = scores[chosen[n]] * factor * (r.gains ? r.gains[chosen[n]] : 1);
}

/* Admit the top `capacity` experts, ranked by their best score in the block, then route its
 * rows. */
static void choose_for_block(Routing r, const float *logits, float *weights, i64 *chosen,
                             i64 rows) {
    float best[r.count];
    char is_admitted[r.count];
    for (i64 i = 0; i < r.count; i++) {
        float top = logits[i];
        for (i64 row = 1; row < rows; row++) top = MAX(logits[row * r.count + i], top);
        best[i] = sigmoid_of(top) + r.bias[i];
        is_admitted[i] = 0;
    }
    for (i64 n = 0; n < r.capacity; n++) is_admitted[take_best(best, r.count)] = 1;
    for (i64 row = 0; row < rows; row++)
        choose(r, logits + row * r.count, is_admitted, weights + row * r.active,
               chosen + row * r.active);
}

static void route(Routing r, const float *x, float *logits, float *weights, i64 *chosen, i64 rows,
                  i64 width) {
#pragma omp parallel if (rows * r.count * width > THREADED)
    {
#pragma omp for
        for (i64 expert = 0; expert < r.count; expert++)
            for (i64 row = 0; row < rows; row++)
                logits[row * r.count + expert] =
                    inner_product(x + row * width, r.router + expert * width, width);
#pragma omp for nowait
        for (i64 row = 0; row < rows; row++) {
            float *own_logits = logits + row * r.count, *own_weights = weights + row * r.active;
            if (!r.capacity) {
                choose(r, own_logits, NULL, own_weights, chosen + row * r.active);
            } else if (row == 0 || r.positions[row] % r.block_size == 0) {
                i64 stop = row + 1;
                while (stop < rows && r.positions[stop] % r.block_size != 0) stop++;
                choose_for_block(r, own_logits, own_weights, chosen + row * r.active, stop - row);
            }
        }
    }
}

/* Add the weighted outputs of each row's experts to `residual`. */
int experts(const float *x, const float *routed, const float *router, const float *bias,
            const float *gains, const ints *gate_up, const ints *down, float *residual,
            const i64 *positions, const Matrix *first, const Matrix *second, i64 rows, i64 count,
            i64 active, i64 groups, i64 active_groups, i64 capacity, i64 block_size,
            i64 is_normalized, i64 is_gelu, double scale) {
    i64 width = first->inputs, inner = second->inputs;
    i64 pairs = rows * active, next[count], used = 0;
    i64 *chosen = malloc(3 * pairs * sizeof(i64) +
                         (pairs * (1 + inner + width) + rows * count) * sizeof(float));
    if (!chosen) return 0;
    /* The (row, expert) pairs are sorted by expert. `places` maps a pair to its sorted index, and
     * `sources` maps a sorted index to its row. */
    i64 *places = chosen + pairs, *sources = places + pairs;
    float *weights = (float *)(sources + pairs), *hidden = weights + pairs;
    float *outputs = hidden + pairs * inner, *logits = outputs + pairs * width;
    Routing r = {.router = router, .bias = bias, .gains = gains, .positions = positions,
                 .count = count, .active = active, .groups = groups, .active_groups = active_groups,
                 .capacity = capacity, .block_size = block_size, .is_normalized = is_normalized,
                 .scale = scale};
    route(r, routed, logits, weights, chosen, rows, width);

    Block blocks[count + pairs / ROW_BLOCK];
    memset(next, 0, sizeof next);
    for (i64 pair = 0; pair < pairs; pair++) next[chosen[pair]]++;
    for (i64 expert = 0, first = 0; expert < count; expert++) {
        i64 end = first + next[expert];
        for (next[expert] = first; first < end; first += blocks[used++].rows)
            blocks[used] = (Block){first, MIN(ROW_BLOCK, end - first), expert};
    }
    for (i64 pair = 0; pair < pairs; pair++)
        sources[places[pair] = next[chosen[pair]]++] = pair / active;

    int is_done =
        !pairs || (multiply(first, gate_up, x, sources, blocks, used, SWIGLU + is_gelu, hidden) &&
                   multiply(second, down, hidden, NULL, blocks, used, STORE, outputs));
#pragma omp parallel for if (pairs * width > THREADED)
    for (i64 row = 0; row < rows * is_done; row++)
        for (i64 i = 0; i < width; i += LANES) {
            floats sum = load(residual + row * width + i, width - i, 0);
            for (i64 pair = row * active; pair < (row + 1) * active; pair++)
                sum += weights[pair] * load(outputs + places[pair] * width + i, width - i, 0);
            store(residual + row * width + i, width - i, sum);
        }
    free(chosen);
    return is_done;
}
