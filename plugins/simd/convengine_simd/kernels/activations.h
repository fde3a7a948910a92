#pragma once

#include "job.h"

// In place. A NaN stays a NaN.
void activate(vec* values, long count, Activation activation, real alpha);
