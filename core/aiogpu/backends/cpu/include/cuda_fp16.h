#pragma once
#define __CUDA_FP16_H__
#define __CUDA_FP16_TYPES_EXIST__

#include "aiogpu/narrow.h"

AIOGPU_NARROW(__half, __half2, half, 10)

typedef __half half;
typedef __half2 half2;
