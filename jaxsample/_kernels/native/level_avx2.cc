// The kernel for x86 processors with AVX2.
#include "prelude.h"

#ifdef __x86_64__

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c,bmi"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma,f16c,bmi")
#endif

#define JAXSAMPLE_LEVEL avx2
#define JAXSAMPLE_LANES 8
#include "draw_row.h"

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

void jaxsample::DrawRowAvx2(const Call& call, int64_t r) { avx2::DrawRow(call, r); }

#endif
