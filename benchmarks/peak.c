/* These loops measure what the CPU can do at best, with the kernels' own instructions. */

#include <stdint.h>
#include <string.h>

#include "vectors.h"

#define SUMS 10

/* This multiplies bytes as the int8 tile does, but never touches memory. It gives the count. */
double multiply_bytes(i64 rounds, int32_t seed, int32_t *result) {
    double products = 0;
#pragma omp parallel reduction(+ : products)
    {
        ints sums[SUMS] = {0}, x0 = splat_word(seed), x1 = x0 + 1, w = x0 + 2;
        for (i64 round = 0; round < rounds; round++)
            UNROLLED for (int n = 0; n < SUMS; n++) {
                /* The compiler must believe that the operands change. */
                __asm__ volatile("" : VECTOR_REGISTER(x0), VECTOR_REGISTER(x1));
                sums[n] = add_two_dots(sums[n], x0, w, x1, w);
            }
        for (int n = 0; n < SUMS; n++) result[n] = sums[n][0];
        products = 2.0 * 4 * LANES * SUMS * rounds;
    }
    return products;
}

int32_t read_bytes(const ints *from, i64 bytes) {
    int32_t total = 0;
#pragma omp parallel reduction(+ : total)
    {
        ints sum = {0};
#pragma omp for
        for (i64 i = 0; i < bytes / (i64)sizeof *from; i++) sum += from[i];
        for (int lane = 0; lane < LANES; lane++) total += sum[lane];
    }
    return total;
}
