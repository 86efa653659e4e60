// Feeds rows of logits to llama.cpp's sampler chains, so that Python's speed is not counted against it.
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct { int32_t id; float logit, p; } candidate;
typedef struct { candidate *data; size_t size; int64_t selected; bool sorted; } candidates;

void draw_rows(void (*apply)(void *, candidates *), void **chains, candidate *restrict scratch,
               const float *restrict logits, int rows, int width, int32_t *tokens) {
    for (int row = 0; row < rows; row++, logits += width) {
        for (int id = 0; id < width; id++) scratch[id] = (candidate){id, logits[id], 0};
        candidates kept = {scratch, width, -1, false};
        apply(chains[row], &kept);
        tokens[row] = kept.data[kept.selected].id;
    }
}
