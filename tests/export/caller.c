/* Calls an export named "model" on arrays held in files, and writes them back.
 *
 *     caller STEPS FILE...      "-" is NULL, and a file named twice is one array
 *
 * The arrays and the workspace end at a page that cannot be touched. ARGUMENTS is given to the compiler. */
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
    int64_t steps = atoll(argv[1]);
    char **paths = argv + 2;
    void *a[64] = {0};
    size_t sizes[64] = {0}, size;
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
    (void)steps;
    int status = model_workspace_size(STEPS &size);
    if (!status) status = model_run(STEPS ARGUMENTS guarded(size), size);
    for (int i = 0; i < argc - 2; i++) {
        if (!sizes[i]) continue;
        FILE *file = fopen(paths[i], "wb");
        fwrite(a[i], 1, sizes[i], file);
        fclose(file);
    }
    printf("%d %s", status, model_message(status));
    return 0;
}
