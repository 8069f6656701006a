/* Calls an export named "model" on arrays held in files, and writes them back.
 *
 *     caller SIZE,... FILE...      "-" is NULL, and a file named twice is one array
 *
 * The arrays and the workspace end at a page that cannot be touched. Any weights come last.
 * SIZES and ARGUMENTS are given to the compiler. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

static void *guarded(size_t size) {
    size_t page = (size_t)sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    char *start = mmap(NULL, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + room, page, PROT_NONE)) abort();
    return memset(start + room - size, 0xFF, size);
}

int main(int argc, char **argv) {
    int64_t n[8] = {0};
    for (int i = 0; i < 8 && *argv[1]; i++) n[i] = strtoll(argv[1] + (i > 0), &argv[1], 10);
    char **paths = argv + 2;
    void *a[1024] = {0};
    size_t sizes[1024] = {0}, size;
    for (int i = 0; i < argc - 2; i++) {
        for (int j = 0; j < i; j++)
            if (!strcmp(paths[i], paths[j])) a[i] = a[j];
        if (a[i] || !strcmp(paths[i], "-")) continue;
        FILE *file = fopen(paths[i], "rb");
        fseek(file, 0, SEEK_END);
        sizes[i] = (size_t)ftell(file);
        rewind(file);
        if (fread(a[i] = guarded(sizes[i]), 1, sizes[i], file) != sizes[i]) abort();
        fclose(file);
    }
    (void)n;
    int status = model_workspace_size(SIZES &size);
#ifdef MODEL_WORKSPACE_SIZE
    if (!status && size > MODEL_WORKSPACE_SIZE) abort();
#endif
#ifdef MODEL_WEIGHTS_SIZE
    void *weights = guarded(MODEL_WEIGHTS_SIZE), **plain = a + argc - 2 - MODEL_WEIGHT_ARRAYS;
    if (!status) status = model_pack((const void *const *)plain, weights, MODEL_WEIGHTS_SIZE);
    for (int i = 0; i < MODEL_WEIGHT_ARRAYS; i++) { /* a run must not need them */
        memset(plain[i], 0xFF, sizes[plain - a + i]);
        sizes[plain - a + i] = 0;
    }
#define WEIGHTS weights,
#else
#define WEIGHTS
#endif
    if (!status) status = model_run(SIZES WEIGHTS ARGUMENTS guarded(size), size);
    for (int i = 0; i < argc - 2; i++) {
        if (!sizes[i]) continue;
        FILE *file = fopen(paths[i], "wb");
        fwrite(a[i], 1, sizes[i], file);
        fclose(file);
    }
    printf("%d %s", status, model_message(status));
    return 0;
}
