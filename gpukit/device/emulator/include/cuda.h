// Sources include this by habit, and use only the runtime.
#pragma once
#include "cuda_runtime.h"
