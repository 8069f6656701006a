/* The checks of an exported GRU(3, 5). It exits with the line of the first that fails. */
#include <string.h>

#include "model.h"

#define EXPECT(condition) \
    if (!(condition)) return __LINE__

static float x[MODEL_X_COUNT(4)], y[MODEL_Y_COUNT(4)], first[MODEL_Y_COUNT(4)], h[MODEL_H_COUNT];
static char workspace[1 << 20];

int main(void) {
    size_t size, less;
    EXPECT(MODEL_X_COUNT(4) == 12 && MODEL_Y_COUNT(4) == 20 && MODEL_H0_COUNT == 10);
    EXPECT(model_workspace_size(4, NULL) == MODEL_NULL_POINTER);
    EXPECT(model_workspace_size(-1, &size) == MODEL_BAD_STEPS);
    EXPECT(model_workspace_size(INT64_MAX, &size) == MODEL_BAD_STEPS);
    EXPECT(model_workspace_size(INT32_MAX, &size) == MODEL_OK && size >= (size_t)INT32_MAX * 20);
    EXPECT(model_workspace_size(4, &size) == MODEL_OK && size < sizeof workspace / 2);
    EXPECT(model_workspace_size(3, &less) == MODEL_OK && less <= size);

    y[0] = h[0] = 7;
    EXPECT(model_run(-1, x, NULL, y, h, workspace, size) == MODEL_BAD_STEPS);
    EXPECT(model_run(4, NULL, NULL, y, h, workspace, size) == MODEL_NULL_POINTER);
    EXPECT(model_run(4, x, NULL, NULL, h, workspace, size) == MODEL_NULL_POINTER);
    EXPECT(model_run(4, x, NULL, y, NULL, workspace, size) == MODEL_NULL_POINTER);
    EXPECT(model_run(4, x, NULL, y, h, NULL, size) == MODEL_NULL_POINTER);
    EXPECT(model_run(4, x, NULL, y, h, workspace, size - 1) == MODEL_SMALL_WORKSPACE);
    EXPECT(model_run(4, y + 8, NULL, y, h, workspace, size) == MODEL_OVERLAP);
    EXPECT(model_run(4, x, NULL, y, y + 10, workspace, size) == MODEL_OVERLAP);
    EXPECT(model_run(4, (float *)(void *)workspace, NULL, y, h, workspace, size) == MODEL_OVERLAP);
    EXPECT(y[0] == 7 && h[0] == 7);
    EXPECT(model_run(0, NULL, h, NULL, h, workspace, size) == MODEL_OK && h[0] == 7);

    EXPECT(model_run(4, x, NULL, first, h, workspace, SIZE_MAX) == MODEL_OK);
    for (int shift = 0; shift < 130; shift++) {
        memset(workspace, 0xFF, size + 256);
        EXPECT(model_run(4, x, NULL, y, h, workspace + shift, size) == MODEL_OK && !memcmp(y, first, sizeof y));
        EXPECT(workspace[shift + size] == (char)0xFF && (!shift || workspace[shift - 1] == (char)0xFF));
    }

    volatile float tiny = 1e-40f; /* the caller's subnormals are its own again */
    EXPECT(tiny * 2 > 0);
    EXPECT(strstr(model_message(MODEL_SMALL_WORKSPACE), "workspace") && !strcmp(model_message(-3), "unknown status"));
    return 0;
}
