// <cmath>, <cstdint>, <cstdio> and their kin: NVRTC has the functions built in, but not under `std`.
#pragma once

#include "aiogpu_integers.cuh"

namespace std {

using ::int8_t; using ::int16_t; using ::int32_t; using ::int64_t; using ::intptr_t; using ::intmax_t;
using ::uint8_t; using ::uint16_t; using ::uint32_t; using ::uint64_t; using ::uintptr_t; using ::uintmax_t;
using ::size_t; using ::ptrdiff_t;

using ::printf; using ::malloc; using ::free; using ::memcpy; using ::memset;
using ::abs; using ::labs; using ::llabs; using ::isfinite; using ::isinf; using ::isnan; using ::signbit;

#define AIOGPU_MATH(name) using ::name; using ::name##f;
AIOGPU_MATH(acos) AIOGPU_MATH(acosh) AIOGPU_MATH(asin) AIOGPU_MATH(asinh) AIOGPU_MATH(atan) AIOGPU_MATH(atan2)
AIOGPU_MATH(atanh) AIOGPU_MATH(cbrt) AIOGPU_MATH(ceil) AIOGPU_MATH(copysign) AIOGPU_MATH(cos) AIOGPU_MATH(cosh)
AIOGPU_MATH(erf) AIOGPU_MATH(erfc) AIOGPU_MATH(exp) AIOGPU_MATH(exp2) AIOGPU_MATH(expm1) AIOGPU_MATH(fabs)
AIOGPU_MATH(fdim) AIOGPU_MATH(floor) AIOGPU_MATH(fma) AIOGPU_MATH(fmax) AIOGPU_MATH(fmin) AIOGPU_MATH(fmod)
AIOGPU_MATH(frexp) AIOGPU_MATH(hypot) AIOGPU_MATH(ilogb) AIOGPU_MATH(ldexp) AIOGPU_MATH(lgamma) AIOGPU_MATH(llrint)
AIOGPU_MATH(llround) AIOGPU_MATH(log) AIOGPU_MATH(log10) AIOGPU_MATH(log1p) AIOGPU_MATH(log2) AIOGPU_MATH(logb)
AIOGPU_MATH(lrint) AIOGPU_MATH(lround) AIOGPU_MATH(modf) AIOGPU_MATH(nearbyint) AIOGPU_MATH(nextafter)
AIOGPU_MATH(pow) AIOGPU_MATH(remainder) AIOGPU_MATH(remquo) AIOGPU_MATH(rint) AIOGPU_MATH(round) AIOGPU_MATH(scalbn)
AIOGPU_MATH(sin) AIOGPU_MATH(sinh) AIOGPU_MATH(sqrt) AIOGPU_MATH(tan) AIOGPU_MATH(tanh) AIOGPU_MATH(tgamma)
AIOGPU_MATH(trunc)
#undef AIOGPU_MATH

}  // namespace std
