#pragma once

#include "comba/dispatch.h"
#include "longwave/context.h"

namespace longwave::comba {

/// Check the contents of the index tensors of calls whose shapes are right, and with
/// LONGWAVE_CHECK=1 those of the log gates.
void check_values(const Forward& args, const Context& context);
void check_values(const CombaBackwardArgs& args, const Context& context);

}  // namespace longwave::comba
