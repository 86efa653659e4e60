// What the kernel's headers need from outside.
//
// A file that builds the kernel includes this before it turns on its instruction set. The linker keeps one
// copy of each standard template, and that copy must run on every processor.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "call.h"
