// The tier for Skylake servers, which have no VNNI.
#pragma once

#include "cpu/isa/x86_512.h"
// After the operations that it uses.
#include "cpu/isa/pair_dot.h"
