// Element-wise arithmetic, comparisons and logic.
#include <math.h>

#include "ops/operator.h"

static void apply(bn_call *call) { call->out[0] = bn_map(call->row->variant, call->in); }

static void apply_swapped(bn_call *call) { call->out[0] = bn_binary(call->row->variant, call->in[1], call->in[0]); }

static void fold(bn_call *call) {
  call->out[0] = call->in[0];
  for (int i = 1; i < call->op->input_count; i++)
    call->out[0] = bn_binary(call->row->variant, call->out[0], call->in[i]);
}

static void mean(bn_call *call) {
  fold(call);
  call->out[0] = bn_div(call->out[0], bn_like(call->out[0], call->op->input_count));
}

// Rounding leaves an integer as it is.
static void round_off(bn_call *call) {
  call->out[0] = bn_is_float(call->in[0]->type) ? bn_unary(call->row->variant, call->in[0]) : call->in[0];
}

static void error_function(bn_call *call) {
  bn_node *x = call->in[0];
  call->out[0] = bn_cast(bn_unary(BN_ERF_FN, bn_is_float(x->type) ? x : bn_cast(x, BURNISH_FLOAT32)), x->type);
}

static void invert(bn_call *call) {
  bn_node *x = call->in[0];
  call->out[0] = x->type == BURNISH_BOOL ? bn_not(x) : bn_binary(BN_XOR_FN, x, bn_integer(call->graph, x->type, -1));
}

static void shift(bn_call *call) {
  bn_function function = bn_choice_attribute(call, "direction", "LEFT RIGHT") ? BN_SHIFT_RIGHT_FN : BN_SHIFT_LEFT_FN;
  call->out[0] = bn_map(function, call->in);
}

static void reciprocal(bn_call *call) { call->out[0] = bn_power(call->in[0], -1); }

static void sign(bn_call *call) {
  bn_node *x = call->in[0], *zero = bn_like(x, 0);
  bn_node *rest = bn_is_unsigned(x->type) ? x : bn_select(bn_less(x, zero), bn_like(x, -1), x);
  call->out[0] = bn_select(bn_less(zero, x), bn_like(x, 1), rest);
}

static void modulo(bn_call *call) {
  bool truncates = bn_flag_attribute(call, "fmod", false);
  call->out[0] = truncates ? bn_map(BN_REM_FN, call->in) : bn_modulo(call->in[0], call->in[1]);
}

// By squaring, which is exact. Past an exponent of 63, only a base of -1, 0 or 1 has a result that fits.
static bn_node *integer_power(bn_node *x, bn_node *exponent) {
  bn_node *one = bn_like(x, 1), *result = one, *square = x, *zero = bn_like(exponent, 0);
  bn_node *odd = bn_binary(BN_AND_FN, exponent, bn_like(exponent, 1));
  bn_node *bits = bn_min(bn_abs(exponent), bn_plus(odd, 62));
  for (int bit = 0; bit < 6; bit++, square = bn_mul(square, square))
    result = bn_select(bn_equal(bn_and(bits, bn_like(bits, 1 << bit)), zero), result, bn_mul(result, square));
  bn_node *vanishes = bn_and(bn_less(exponent, zero), bn_differs(bn_abs(x), one));
  return bn_select(vanishes, bn_like(x, 0), result);
}

static void power(bn_call *call) {
  bn_node *exponent = call->in[1], *x = bn_expand(call->in[0], exponent->rank, exponent->dims), *result;
  double known;
  bool uniform = bn_is_uniform(exponent, &known);
  if (uniform && (bn_is_float(x->type) || known == 1 || known == 2 || known == 3)) {
    result = bn_power(known == 1 || known == 2 || known == 0.5 ? x : bn_widen(x), known);
  } else if (!bn_is_float(x->type) && !bn_is_float(exponent->type)) {
    result = integer_power(x, bn_cast(exponent, BURNISH_INT64));
  } else {
    bn_node *base = bn_is_float(x->type) ? bn_widen(x) : bn_cast(x, BURNISH_FLOAT64);
    result = bn_binary(BN_POW_FN, base, bn_cast(exponent, base->type));
  }
  call->out[0] = bn_cast(result, x->type);
}

static void clip(bn_call *call) {
  bn_node *x = call->in[0];
  if (call->in[1]) x = bn_max(x, bn_scalar_input(call, 1));
  call->out[0] = call->in[2] ? bn_min(x, bn_scalar_input(call, 2)) : x;
}

static void clip_by_attributes(bn_call *call) {
  bn_node *x = call->in[0];
  call->out[0] = bn_clamp(x, bn_like(x, bn_real_attribute(call, "min", -0x1.fffffep127)),
                          bn_like(x, bn_real_attribute(call, "max", 0x1.fffffep127)));
}

static void is_nan(bn_call *call) { call->out[0] = bn_differs(call->in[0], call->in[0]); }

static void is_infinite(bn_call *call) {
  bn_node *x = call->in[0];
  bool low = bn_flag_attribute(call, "detect_negative", true), high = bn_flag_attribute(call, "detect_positive", true);
  call->out[0] = bn_equal(low && high ? bn_abs(x) : x, bn_like(x, high ? INFINITY : low ? -INFINITY : NAN));
}

const bn_operator bn_arithmetic_operators[] = {
    {"Abs", 6, "X:number", 1, "", apply, BN_ABS_FN},
    {"Acos", 7, "input:real", 1, "", apply, BN_ACOS_FN},
    {"Acosh", 9, "input:real", 1, "", apply, BN_ACOSH_FN},
    {"Add", 7, "A:number B:A", 1, "", apply, BN_ADD_FN},
    {"And", 7, "A:bool B:A", 1, "", apply, BN_AND_FN},
    {"Asin", 7, "input:real", 1, "", apply, BN_ASIN_FN},
    {"Asinh", 9, "input:real", 1, "", apply, BN_ASINH_FN},
    {"Atan", 7, "input:real", 1, "", apply, BN_ATAN_FN},
    {"Atanh", 9, "input:real", 1, "", apply, BN_ATANH_FN},
    {"BitShift", 11, "X:integer Y:X", 1, "direction!", shift},
    {"BitwiseAnd", 18, "A:bits B:A", 1, "", apply, BN_AND_FN},
    {"BitwiseNot", 18, "X:bits", 1, "", invert},
    {"BitwiseOr", 18, "A:bits B:A", 1, "", apply, BN_OR_FN},
    {"BitwiseXor", 18, "A:bits B:A", 1, "", apply, BN_XOR_FN},
    {"Ceil", 6, "X:number", 1, "", round_off, BN_CEIL_FN},
    {"Clip", 6, "input:real", 1, "min max", clip_by_attributes},
    {"Clip", 11, "input:number min?:input max?:input", 1, "", clip},
    {"Cos", 7, "input:real", 1, "", apply, BN_COS_FN},
    {"Cosh", 9, "input:real", 1, "", apply, BN_COSH_FN},
    {"Div", 7, "A:number B:A", 1, "", apply, BN_DIV_FN},
    {"Equal", 7, "A:any B:A", 1, "", apply, BN_EQUAL_FN},
    {"Erf", 9, "input:number", 1, "", error_function},
    {"Exp", 6, "input:real", 1, "", apply, BN_EXP_FN},
    {"Floor", 6, "X:number", 1, "", round_off, BN_FLOOR_FN},
    {"Greater", 7, "A:number B:A", 1, "", apply_swapped, BN_LESS_FN},
    {"GreaterOrEqual", 12, "A:number B:A", 1, "", apply_swapped, BN_LESS_EQUAL_FN},
    {"IsInf", 10, "X:real", 1, "detect_negative detect_positive", is_infinite},
    {"IsNaN", 9, "X:real", 1, "", is_nan},
    {"Less", 7, "A:number B:A", 1, "", apply, BN_LESS_FN},
    {"LessOrEqual", 12, "A:number B:A", 1, "", apply, BN_LESS_EQUAL_FN},
    {"Log", 6, "input:real", 1, "", apply, BN_LOG_FN},
    {"Max", 6, "data*:number", 1, "", fold, BN_MAX_FN},
    {"Mean", 6, "data*:real", 1, "", mean, BN_ADD_FN, BN_WIDE},
    {"Min", 6, "data*:number", 1, "", fold, BN_MIN_FN},
    {"Mod", 10, "A:number B:A", 1, "fmod", modulo},
    {"Mul", 7, "A:number B:A", 1, "", apply, BN_MUL_FN},
    {"Neg", 6, "X:number", 1, "", apply, BN_NEG_FN},
    {"Not", 1, "X:bool", 1, "", invert},
    {"Or", 7, "A:bool B:A", 1, "", apply, BN_OR_FN},
    {"Pow", 7, "X:number Y:number", 1, "", power},
    {"Reciprocal", 6, "X:real", 1, "", reciprocal},
    {"Round", 11, "X:number", 1, "", round_off, BN_ROUND_FN},
    {"Sigmoid", 6, "X:real", 1, "", apply, BN_SIGMOID_FN},
    {"Sign", 9, "input:number", 1, "", sign},
    {"Sin", 7, "input:real", 1, "", apply, BN_SIN_FN},
    {"Sinh", 9, "input:real", 1, "", apply, BN_SINH_FN},
    {"Sqrt", 6, "X:real", 1, "", apply, BN_SQRT_FN},
    {"Sub", 7, "A:number B:A", 1, "", apply, BN_SUB_FN},
    {"Sum", 6, "data*:number", 1, "", fold, BN_ADD_FN, BN_WIDE},
    {"Tan", 7, "input:real", 1, "", apply, BN_TAN_FN},
    {"Tanh", 6, "input:real", 1, "", apply, BN_TANH_FN},
    {"Where", 9, "condition:bool X:any Y:X", 1, "", apply, BN_SELECT_FN},
    {"Xor", 7, "A:bool B:A", 1, "", apply, BN_XOR_FN},
    {"burnish::Atan2", 1, "Y:real X:Y", 1, "", apply, BN_ATAN2_FN},
    {"burnish::Expm1", 1, "X:real", 1, "", apply, BN_EXPM1_FN},
    {"burnish::Log1p", 1, "X:real", 1, "", apply, BN_LOG1P_FN},
    {0},
};
