/* Streams audio through an exported LSTM in blocks, as an audio callback would, and times each block.
 *
 *     stream_amp INPUT OUTPUT      raw float32 samples in; the last layer's units for each sample out */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "amp.h"

enum { BLOCK = 64, RATE = 48000, MOST_BLOCKS = 1 << 20 };

static float x[AMP_X_COUNT(BLOCK)], y[AMP_Y_COUNT(BLOCK)], h[AMP_H_COUNT], c[AMP_C_COUNT];
static char workspace[AMP_WORKSPACE_SIZE];
static double times[MOST_BLOCKS];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static int fail(const char *message) {
    fprintf(stderr, "stream_amp: %s\n", message);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 3) return fail("expected INPUT and OUTPUT");
    FILE *input = fopen(argv[1], "rb"), *output = input ? fopen(argv[2], "wb") : NULL;
    if (!output) return fail("cannot open the files");

    size_t blocks = 0, samples = 0, steps;
    double total = 0;
    while (blocks < MOST_BLOCKS && (steps = fread(x, sizeof *x, BLOCK, input))) {
        double start = now();
        int status = amp_run((int64_t)steps, x, h, c, y, h, c, workspace, sizeof workspace); /* the state stays in place */
        total += times[blocks++] = now() - start;
        if (status != AMP_OK) return fail(amp_message(status));
        fwrite(y, sizeof *y, AMP_Y_COUNT(steps), output);
        samples += steps;
    }
    if (!blocks) return fail("the input is empty");

    qsort(times, blocks, sizeof *times, ascending);
    printf("real-time factor %.4f at %d Hz; a block of %d samples may take %.0f us\n", total * RATE / samples, RATE,
           BLOCK, 1e6 * BLOCK / RATE);
    printf("%zu blocks: median %.1f us, 99.9%% within %.1f us, worst %.1f us\n", blocks, times[blocks / 2] * 1e6,
           times[blocks * 999 / 1000] * 1e6, times[blocks - 1] * 1e6);
    return fclose(output) != 0;
}
