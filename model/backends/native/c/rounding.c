/* Quantize activations and weights to integers, as model/quant defines it. */

/* Quantize to codes in [-levels, levels], add the zero point `zero`, and return the scale. */
INLINE float round_to_bytes(const float *x, int8_t *codes, i64 count, int levels, int zero) {
    floats tops = splat(1e-30f), poison = {0}; /* NaN for a non-finite input; max hides that */
    for (const floats *v = (const floats *)x; v < (const floats *)(x + count); v++)
        tops = larger(tops, magnitude(*v)), poison = (floats)((ints)poison | (ints)(*v - *v));
    float scale = largest_lane(tops) / levels, inverse = 1 / scale;
#pragma omp simd
    for (i64 i = 0; i < count; i++) {
        union { float value; int32_t bits; } shifted = {x[i] * inverse + ROUNDER};
        codes[i] = shifted.bits + zero;
    }
    return scale + sum_of_lanes(poison);
}

/* Run log2(radix) stages of a Hadamard transform in registers. The first stage pairs vectors at a
 * distance of `apart`. */
INLINE void butterflies(floats *v, i64 count, i64 apart, const int radix) {
    for (floats *block = v; block < v + count; block += radix * apart)
        for (floats *first = block; first < block + apart; first++) {
            floats x[8];
            UNROLLED for (int n = 0; n < radix; n++) x[n] = first[n * apart];
            UNROLLED for (int step = 1; step < radix; step *= 2)
                UNROLLED for (int n = 0; n < radix; n++)
                    if (!(n & step)) {
                        floats sum = x[n] + x[n + step];
                        x[n + step] = x[n] - x[n + step], x[n] = sum;
                    }
            UNROLLED for (int n = 0; n < radix; n++) first[n * apart] = x[n];
        }
}

/* Rotate a row by a block-diagonal Hadamard matrix, quantize it, and return the scale. */
static float rotate_and_round(const float *x, int8_t *codes, i64 inputs, int levels, int zero) {
    i64 size = MIN(inputs & -inputs, 512), count = inputs / LANES, apart = 1; /* `hadamard_size` */
    floats rotated[count] ALIGNED;
    for (i64 i = 0; i < count; i++) {
        floats v = ((const floats *)x)[i];
        UNROLLED for (int lanes = 1; lanes < LANES; lanes *= 2)
            v = v * pick((lane_numbers() & lanes) != 0, splat(-1), splat(1)) + swapped(v, lanes);
        rotated[i] = v;
    }
    for (; 8 * apart * LANES <= size; apart *= 8) butterflies(rotated, count, apart, 8);
    if (4 * apart * LANES == size) butterflies(rotated, count, apart, 4);
    if (2 * apart * LANES == size) butterflies(rotated, count, apart, 2);
    return round_to_bytes((float *)rotated, codes, inputs, levels, zero) / sqrtf(size);
}

void quantize_rows(const float *x, int8_t *codes, float *scales, i64 rows, i64 inputs, i64 levels) {
#pragma omp parallel for if (rows * inputs > THREADED)
    for (i64 row = 0; row < rows; row++)
        scales[row] = rotate_and_round(x + row * inputs, codes + row * inputs, inputs, levels, 0);
}

/* ---- int4 weights -------------------------------------------------------------------------- */

INLINE floats nearest_level(floats w, floats lowest, floats inverse) {
    return smaller(larger((w - lowest) * inverse, splat(0)), splat(15)) + ROUNDER - ROUNDER;
}

/* Fit a scale and an offset like `_fit_groups` in quantizer.py, with one group per lane. */
INLINE void fit_groups(const floats *w, const float *importance, const float *margins, i64 tries,
                       floats *best_scale, floats *best_lowest) {
    floats low = w[0], high = w[0], mean = {0}, best_gain = {0}, weighted[GROUP];
    float total = 0;
    for (int i = 0; i < GROUP; i++) {
        low = smaller(low, w[i]), high = larger(high, w[i]);
        mean += importance[i] * w[i], total += importance[i];
    }
    mean /= total;
    for (int i = 0; i < GROUP; i++) weighted[i] = importance[i] * (w[i] - mean);
    floats step = larger((high - low) / 15, splat(1e-30f));
    *best_scale = step, *best_lowest = low + (mean - mean); /* propagates a NaN */
    for (const float *margin = margins; margin < margins + 2 * tries; margin += 2) {
        floats lowest = low + margin[0] * step,
               inverse = 15 / ((15 - margin[0] - margin[1]) * step);
        floats sum = {0}, squares = {0}, covariance = {0};
        for (int i = 0; i < GROUP; i++) {
            floats level = nearest_level(w[i], lowest, inverse), share = importance[i] * level;
            sum += share, squares += share * level, covariance += weighted[i] * level;
        }
        floats variance = squares - sum * sum / total, scale = covariance / variance;
        ints is_better =
            (scale * covariance > best_gain) & (variance > 1e-3f * total) & (scale > 0);
        best_gain = pick(is_better, scale * covariance, best_gain);
        *best_scale = pick(is_better, scale, *best_scale);
        *best_lowest = pick(is_better, mean - scale * sum / total, *best_lowest);
    }
}

/* Compute the fields of an int4 `QuantizedWeight`. `importance` has one value per input. */
void quantize_int4(const float *weights, const float *importance, const float *margins,
                   uint32_t *codes, uint16_t *scales, uint16_t *offsets, i64 tries, i64 rows,
                   i64 inputs) {
    i64 groups = inputs / GROUP;
#pragma omp parallel for schedule(dynamic) if (rows * inputs > THREADED)
    for (i64 row = 0; row < rows; row += LANES)
        for (i64 group = 0; group < groups; group++) {
            floats w[GROUP], scale, lowest;
            for (int lane = 0; lane < LANES; lane++)
                for (int i = 0; i < GROUP; i++)
                    w[i][lane] = weights[MIN(row + lane, rows - 1) * inputs + group * GROUP + i];
            fit_groups(w, importance + group * GROUP, margins, tries, &scale, &lowest);
            ints short_scale = narrowed(BFLOAT16, scale), words[GROUP / 8] = {0};
            ints short_offset = narrowed(BFLOAT16, lowest + 8 * scale);
            scale = widened(BFLOAT16, short_scale, 0);
            lowest = widened(BFLOAT16, short_offset, 0) - 8 * scale;
            for (int i = 0; i < GROUP; i++) {
                floats level = nearest_level(w[i], lowest, 1 / scale);
                words[i / 8] |= __builtin_convertvector(level, ints) << 4 * (i % 8);
            }
            for (int lane = 0; lane < MIN(LANES, rows - row); lane++) {
                i64 at = (row + lane) * groups + group;
                scales[at] = short_scale[lane], offsets[at] = short_offset[lane];
                for (int word = 0; word < GROUP / 8; word++)
                    codes[at * GROUP / 8 + word] = words[word][lane];
            }
        }
}
