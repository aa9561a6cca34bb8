// NVIDIA's run-time compiler, loaded when it is first needed.
#pragma once

#include "base/files.h"

// As 1000 * major + 10 * minor. Fails, and says what to install, if there is no NVRTC.
int bn_nvrtc_version(void);
// Machine code for `arch`, such as "sm_90a". Several threads may call this, each with its own arena.
bn_bytes bn_nvrtc_compile(bn_arena *arena, const char *source, const char *arch);
