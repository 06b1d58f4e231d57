/* This runs under qemu, and calls the ARM build of the kernels for instruction_sets.py.
 *
 * A call is a Call, then the bytes of each buffer. The answer is its result, then the same bytes. */

#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define MOST 20 /* arguments, besides one double, which ARM passes apart from them */

typedef struct {
    char name[32];
    double real;
    int64_t values[MOST], buffers[MOST]; /* a value is an offset if its buffer is not -1 */
    int64_t sizes[MOST];
} Call;

int main(int count, char **arguments) {
    void *library = dlopen(arguments[1], RTLD_NOW);
    for (Call call; fread(&call, sizeof call, 1, stdin); fflush(stdout)) {
        char *buffers[MOST];
        int64_t *v = call.values;
        for (int n = 0; n < MOST; n++) fread(buffers[n] = malloc(call.sizes[n]), 1, call.sizes[n], stdin);
        for (int n = 0; n < MOST; n++) v[n] += call.buffers[n] < 0 ? 0 : (int64_t)buffers[call.buffers[n]];
        int64_t (*function)(double, ...) = dlsym(library, call.name);
        int64_t result = function(call.real, v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7], v[8],
                                  v[9], v[10], v[11], v[12], v[13], v[14], v[15], v[16], v[17],
                                  v[18], v[19]);
        fwrite(&result, sizeof result, 1, stdout);
        for (int n = 0; n < MOST; n++) fwrite(buffers[n], 1, call.sizes[n], stdout), free(buffers[n]);
    }
}
