// The kernel for any processor. Its vectors are those of SSE2 on x86, and of Neon on Arm.
#include "prelude.h"

#define JAXSAMPLE_LEVEL baseline
#define JAXSAMPLE_LANES 4
#include "draw_row.h"

void jaxsample::DrawRowBaseline(const Call& call, int64_t r) { baseline::DrawRow(call, r); }
