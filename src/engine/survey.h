// A first lowering of the model, for all its sizes at once, which finds its faults and tells what its outputs are.
#pragma once

#include "backend/backend.h"
#include "engine/interface.h"

typedef struct {
  bn_graph *graph;
  bool is_general;  // its constant sizes are the same for every input
} bn_findings;

// `folder` runs constant subgraphs.
bn_findings bn_survey(bn_arena *arena, const bn_model *model, const bn_interface *interface, bn_backend *folder);
void bn_describe_outputs(bn_arena *arena, bn_interface *interface, const bn_model *model, bn_findings findings);
