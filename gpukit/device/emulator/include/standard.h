// The standard headers that nvcc has always read before a file begins.
#pragma once
#define GPUKIT_STANDARD
#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../cuda.h"
