/* Streams frames through an export named "model", whose first input is a frame and whose others are states, updated
 * in place. It prints the median and the worst time of a frame, in microseconds.
 *
 *     stream FRAMES RESULTS      FRAME, RESULT and STATES (their elements) and ARGUMENTS are given to the compiler */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

static _Alignas(64) float frame[FRAME], result[RESULT], states[STATES];
static char workspace[MODEL_WORKSPACE_SIZE];
static double times[10000];

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec * 1e-3;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv) {
    FILE *frames = fopen(argv[1], "rb"), *results = fopen(argv[argc - 1], "wb");
    size_t count = 0;
    while (count < sizeof times / sizeof *times && fread(frame, sizeof frame, 1, frames)) {
        double start = now();
        int status = model_run(ARGUMENTS, workspace, sizeof workspace);
        times[count++] = now() - start;
        if (status) return status;
        fwrite(result, sizeof result, 1, results);
    }
    double first = times[0];
    qsort(times + 1, count - 1, sizeof *times, ascending);
    printf("first %.1f, median %.1f, 99.9%% %.1f, worst %.1f\n", first, times[count / 2], times[count * 999 / 1000],
           times[count - 1]);
    return fclose(results);
}
