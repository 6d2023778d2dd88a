// Haswell, Zen and later.
#pragma once

#include "cpu/isa/x86_256.h"
// After the operations that it uses.
#include "cpu/isa/pair_dot.h"
