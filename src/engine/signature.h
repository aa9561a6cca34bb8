#pragma once

#include "ir/schedule.h"

// A hash of all that decides how fast consecutive groups run: their shapes, types and code, and how they connect.
// Equal layers have equal signatures, whatever their weights and wherever they stand.
uint64_t bn_signature(bn_arena *arena, const bn_group *groups, int span);
