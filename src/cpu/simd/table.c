// Compiled once for each instruction set, with BN_ISA naming the table.
#include "cpu/simd/depthwise.h"
#include "cpu/simd/triples.h"
#include "cpu/simd/winograd.h"

#define LIST_TILE_FUNCTION(name, ...) [BN_##name##_FN] = tile_##name,

const bn_isa BN_ISA = {
    .name = ISA_NAME,
    .lanes = LANES,
    .max_vectors = WIDEST_TILE,
    .max_triple_vectors = WIDEST_TRIPLES,
    .functions = {VECTOR_FUNCTIONS(LIST_TILE_FUNCTION)},
    .activate = activate,
    .fold_rows = fold_rows,
    .fold_columns = fold_columns,
    .load_guarded = load_guarded,
    .transpose = transpose,
    .from_float16 = from_float16_run,
    .from_bfloat16 = from_bfloat16_run,
    .to_float16 = to_float16_run,
    .to_bfloat16 = to_bfloat16_run,
    .matmul = matmul,
    .depthwise = depthwise,
    .softmax = softmax,
    .winograd_weights = winograd_weights,
    .winograd_input = winograd_input,
    .winograd_output = winograd_output,
    .triples = triples,
    .balance_rows = balance_rows,
    .add_magnitudes = add_magnitudes,
    .balance_panel = balance_panel,
};
