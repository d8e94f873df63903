// Every kernel, written once over a path's primitives.
//
// A path's file includes this inside its unnamed namespace, and nothing here uses a template of the standard library,
// so no code built for one instruction set can be linked into another's callers.

// clang-format off
#include "vectors.h"
#include "float_linear.h"
#include "integer_linear.h"
#include "attention.h"
#include "rows.h"
#include "sweep.h"
// clang-format on

void multiply(const Matrix& matrix, const Inputs& inputs, const Outputs& outputs, int first_panel, int end_panel) {
  (is_integer(matrix) ? multiply_integers : multiply_floats)(matrix, inputs, outputs, first_panel, end_panel);
}

constexpr Path kPath = {quantize, multiply, remember, attend,      kFloatTile, normalize,
                        gate,     widen,    dot,      round_group, sweep};
