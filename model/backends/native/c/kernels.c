/* The CPU kernels, compiled for the host at load time as a single translation unit.
 *
 * Every output is summed in a fixed order, so a row's result depends on neither the rest of the
 * batch nor the number of threads. A function that returns a status of 0 has run out of memory,
 * unless its comment names another cause. */

#include <float.h>
#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "vectors.h"

#include "formats.c"
#include "groups.c"
#include "rounding.c"
#include "tiles.c"
#include "linear.c"
#include "experts.c"
#include "rows.c"
#include "attention.c"
#include "sampler.c"
