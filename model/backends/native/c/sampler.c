/* The sampler turns each row of logits into a prediction, as torch/sampler.py does. A floor is the
 * smallest logit that passes the filters, and sharpness is the inverse of a temperature. */

#define MIN_TEMPERATURE 1e-6f /* the minimum temperature to divide by, so that nothing overflows */
#define FIELDS 5      /* of `Prediction` */

enum { NO_UNCERTAINTY, ENTROPY, MARGIN }; /* must match settings.py */

typedef struct { /* must match `_settings` in native/sampler.py */
    double temperature, top_p, top_k, noise_seed, is_tempered, uncertainty, target;
    double schedule_temperature;
} Row;

#define EACH_VECTOR(values, count, body)                            \
    for (i64 i = 0; i < (count); i += LANES) {                      \
        floats v = load((values) + i, (count) - i, -INFINITY);      \
        body;                                                       \
    }

static float largest(const float *logits, i64 count) {
    floats tops = splat(-INFINITY);
    EACH_VECTOR(logits, count, tops = larger(v, tops));
    return largest_lane(tops);
}

/* Return the first index of `value`, or the last index if it is absent. */
static i64 place_of(float value, const float *logits, i64 count) {
    i64 i = 0;
    for (; i + LANES < count; i += LANES)
        if (largest_lane(pick(*(const floats *)(logits + i) == value, splat(1), splat(0)))) break;
    while (i < count - 1 && logits[i] != value) i++;
    return i;
}

/* Sum e^((logit - top) / temperature) over the logits at or above the floor. */
static float mass(const float *logits, i64 count, float top, float temperature, float floor) {
    floats sums = {0};
    float sharpness = 1 / temperature;
    EACH_VECTOR(logits, count,
                sums += pick(v < floor, splat(0), exp_negative((v - top) * sharpness)));
    return sum_of_lanes(sums);
}

/* ---- Filters ------------------------------------------------------------------------------- */

/* These two map floats to integers in the same order, and back. */
INLINE i64 rank_of(float value) {
    int32_t bits = ((ints)splat(value))[0];
    return bits < 0 ? bits ^ INT32_MAX : bits;
}
INLINE float of_rank(int32_t rank) {
    return ((floats)splat_word(rank < 0 ? rank ^ INT32_MAX : rank))[0];
}

/* Bisect for the highest floor at which the remaining logits' `weights` sum to at least
 * `needed`. */
static float highest_floor(const float *logits, const float *weights, i64 count, float top,
                           float needed) {
    i64 low = rank_of(-INFINITY), high = rank_of(top);
    while (low < high) {
        i64 middle = high - (high - low) / 2;
        floats sums = {0}, floor = splat(of_rank(middle));
        EACH_VECTOR(logits, count, sums += (floats)((v >= floor) & *(const ints *)(weights + i)));
        if (sum_of_lanes(sums) >= needed) low = middle;
        else high = middle - 1;
    }
    return of_rank(low);
}

/* Return the smallest logit that is left after applying `top_k` and then `top_p`. */
static float filter_floor(const float *logits, float *weights, i64 count, float top,
                          const Row *row) {
    float floor = -INFINITY, sharpness = 1 / MAX(row->temperature ?: 1, MIN_TEMPERATURE);
    if (row->top_k && row->top_k < count) {
        EACH_VECTOR(logits, count, (void)v; *(floats *)(weights + i) = splat(1));
        floor = highest_floor(logits, weights, count, top, row->top_k);
    }
    if (row->top_p == 1) return floor;
    floats sums = {0};
    EACH_VECTOR(logits, count, sums += *(floats *)(weights + i) =
                                   pick(v < floor, splat(0), exp_negative((v - top) * sharpness)));
    return highest_floor(logits, weights, count, top, row->top_p * sum_of_lanes(sums));
}

/* ---- Noise --------------------------------------------------------------------------------- */

#define STATE 624 /* words of the Mersenne Twister, which is torch's generator on a CPU */

INLINE uint32_t twisted(uint32_t word, uint32_t next, uint32_t far) {
    return far ^ ((word & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
}

/* Generate the next STATE values of `Tensor.uniform_`, so that a seed gives the same noise here as
 * in the torch sampler. */
INLINE void draw_uniform(uint32_t *state, float *draws) {
    for (int i = 0; i < 227; i++) state[i] = twisted(state[i], state[i + 1], state[i + 397]);
    for (int i = 227; i < STATE - 1; i++)
        state[i] = twisted(state[i], state[i + 1], state[i - 227]);
    state[STATE - 1] = twisted(state[STATE - 1], state[0], state[396]);
    for (int i = 0; i < STATE; i++) {
        uint32_t bits = state[i] ^ state[i] >> 11;
        bits ^= bits << 7 & 0x9d2c5680, bits ^= bits << 15 & 0xefc60000;
        draws[i] = (int32_t)((bits ^ bits >> 18) & 0xffffff) * 0x1p-24f;
    }
}

/* Return the argmax of logit plus Gumbel noise, among the tokens at or above the floor. */
static i64 noisy_argmax(const float *logits, i64 count, float floor, const Row *row) {
    uint32_t state[STATE] = {row->noise_seed};
    for (int i = 1; i < STATE; i++) state[i] = 1812433253 * (state[i - 1] ^ state[i - 1] >> 30) + i;
    float temperature = row->temperature, best = -INFINITY, draws[STATE], bounds[STATE];
    i64 token = 0;
    for (i64 first = 0; first < count; first += STATE) {
        i64 size = MIN(STATE, count - first);
        draw_uniform(state, draws);
        /* The noise is at most -log(1 - draw). That bound rules out nearly every token without
         * computing its logarithms. */
        float sharpness = 1 / MAX(temperature, MIN_TEMPERATURE);
        floats hopes = splat(-1);
        EACH_VECTOR(logits + first, size,
                    floats bound = 1.01f * exp_negative(smaller((v - best) * sharpness, splat(0)));
                    *(floats *)(bounds + i) = bound;
                    hopes = larger(bound - (1 - *(floats *)(draws + i)), hopes));
        if (largest_lane(hopes) < 0) continue;
        for (i64 i = 0; i < size; i++) {
            if (1 - draws[i] > bounds[i] || logits[first + i] < floor) continue;
            float score = logits[first + i] - temperature * logf(-logf(MAX(draws[i], FLT_MIN)));
            if (score > best) best = score, token = first + i;
        }
    }
    return token;
}

/* ---- Predictions --------------------------------------------------------------------------- */

static float uncertainty(float *logits, i64 count, float top, float temperature, float floor,
                         int kind) {
    float total = mass(logits, count, top, temperature, floor);
    if (kind == ENTROPY) {
        floats sums = {0};
        EACH_VECTOR(logits, count, floats x = larger((v - top) / temperature, splat(-100));
                    sums -= pick(v < floor, splat(0), x * exp_negative(x)));
        return sum_of_lanes(sums) / total + logf(total);
    }
    i64 best = place_of(top, logits, count);
    logits[best] = -INFINITY;
    float second = largest(logits, count);
    logits[best] = top;
    return ((second < floor ? 0 : expf((second - top) / temperature)) - 1) / total;
}

/* Replace each logit with softcap * tanh(logit / softcap) / schedule_temperature. */
static void cap(float *logits, i64 count, float softcap, float schedule_temperature) {
    float steepness = -2 / softcap, height = softcap / schedule_temperature;
    EACH_VECTOR(logits, count, floats e = exp_negative(magnitude(v) * steepness);
                floats size = (1 - e) / (1 + e) * height;
                store(logits + i, count - i, pick(v < 0, -size, size)));
}

/* Replace capped logits with their probabilities. Store the odds against `token`, and the entropy,
 * in `prediction`. */
static void soften(float *logits, i64 count, float top, i64 token, float *prediction) {
    floats rest = {0}, moments = {0};
    EACH_VECTOR(logits, count, {
        floats x = larger(splat(-100), v - top);
        floats weights = exp_negative(x);
        rest += pick(lane_numbers() == (int32_t)(token - i), splat(0), weights);
        moments -= x * weights;
        store(logits + i, count - i, weights);
    });
    float others = sum_of_lanes(rest), total = others + logits[token], share = 1 / total;
    prediction[1] = others / logits[token];
    prediction[2] = sum_of_lanes(moments) / total + logf(total);
    /* Flush tiny probabilities to zero, since they would cause slow subnormals in a matmul. */
    EACH_VECTOR(logits, count, store(logits + i, count - i, pick(v < 1e-20f, splat(0), v * share)));
}

/* Sample one row. The row stays in the core's cache across the passes over it. */
static void sample_row(float *logits, float *scratch, i64 count, const i64 *banned,
                       i64 banned_count, int is_self_conditioning, float softcap, const Row *row,
                       float *prediction) {
    float *saved = scratch + count + LANES, top_of_all = -INFINITY, floor = -INFINITY;
    if (softcap) cap(logits, count, softcap, row->schedule_temperature);
    else if (is_self_conditioning)
        for (i64 i = 0; i < count; i++) logits[i] /= (float)row->schedule_temperature;
    for (i64 i = 0; i < banned_count; i++) {
        saved[i] = logits[banned[i]], logits[banned[i]] = -INFINITY;
        top_of_all = MAX(saved[i], top_of_all);
    }
    float top = largest(logits, count);
    if (row->temperature || row->is_tempered)
        floor = filter_floor(logits, scratch, count, top, row);
    i64 best = is_self_conditioning || !row->temperature ? place_of(top, logits, count) : 0;
    i64 draw = row->temperature ? noisy_argmax(logits, count, floor, row) : best;
    i64 token = is_self_conditioning ? best : draw;
    for (i64 i = 0; i < banned_count; i++) logits[banned[i]] = saved[i];

    top = MAX(top, top_of_all), floor = row->is_tempered ? floor : -INFINITY;
    float temperature = row->is_tempered && row->temperature ? MAX(row->temperature, MIN_TEMPERATURE) : 1;
    float chosen = logits[token];
    prediction[0] = token, prediction[2] = prediction[3] = 0, prediction[4] = draw;
    if (is_self_conditioning) return soften(logits, count, top, token, prediction);
    if (row->uncertainty)
        prediction[2] = uncertainty(logits, count, top, temperature, floor, row->uncertainty);
    if (row->target >= 0)
        prediction[3] =
            logits[(i64)row->target] - top - logf(mass(logits, count, top, 1, -INFINITY));
    logits[token] = -INFINITY;
    prediction[1] =
        mass(logits, count, top, temperature, floor) * expf((top - chosen) / temperature);
}

/* Sample logits [rows][count], overwriting them, into predictions [rows][FIELDS]. */
int sample(float *logits, const Row *settings, const i64 *banned, float *predictions, i64 rows,
           i64 count, i64 banned_count, i64 is_self_conditioning, double softcap) {
    i64 room = count + LANES + banned_count;
    float *scratch = malloc(omp_get_max_threads() * room * sizeof *scratch);
    if (!scratch) return 0;
#pragma omp parallel for schedule(dynamic) if (rows > 1 && rows * count > 4 * THREADED)
    for (i64 row = 0; row < rows; row++)
        sample_row(logits + row * count, scratch + omp_get_thread_num() * room, count, banned,
                   banned_count, is_self_conditioning, softcap, settings + row,
                   predictions + FIELDS * row);
    free(scratch);
    return 1;
}
