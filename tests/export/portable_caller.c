/* Calls an export named "model" on arrays that lie in one file, and writes the file back. It needs only standard C.
 *
 * The compiler is given BYTES, the file's size; SIZES, the leading arguments; and ARRAYS, offsets from `memory`. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

#ifdef __ARM_ARCH_7EM__
void _start(void);

static void reset(void) {
    *(volatile unsigned *)0xE000ED88 |= 0xF << 20; /* switches the FPU on */
    _start();
}

__attribute__((section(".vectors"))) void *const vectors[] = {(void *)0x20400000, (void *)reset};
#endif

int main(void) {
    char *memory = malloc(BYTES);
    FILE *file = fopen("arrays", "rb");
    if (fread(memory, 1, BYTES, file) != BYTES || fclose(file)) abort();
    struct { size_t size, guard; } workspace = {0, 12345};
    int status = model_workspace_size(SIZES &workspace.size);
    if (!status) status = model_run(SIZES ARRAYS malloc(workspace.size), workspace.size);
    file = fopen("arrays", "wb");
    if (fwrite(memory, 1, BYTES, file) != BYTES || fclose(file) || workspace.guard != 12345) abort();
    puts(model_message(status));
    return status;
}
