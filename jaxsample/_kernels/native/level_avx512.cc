// The kernel for x86 processors with AVX-512.
#include "prelude.h"

#ifdef __x86_64__

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512dq,avx512bw,avx512vl,fma,bmi"))), \
                             apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx512f,avx512dq,avx512bw,avx512vl,fma,bmi")
#endif

#define JAXSAMPLE_LEVEL avx512
#define JAXSAMPLE_LANES 16
#include "draw_row.h"

#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif

void jaxsample::DrawRowAvx512(const Call& call, int64_t r) { avx512::DrawRow(call, r); }

#endif
