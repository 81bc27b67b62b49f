#pragma once

#include <cuda.h>

#include "longwave/tensor.h"

namespace longwave {

/// Lets TMA move tiles of `tile_tokens` tokens of one head, 64 columns at a time, to and from
/// `view`: a 16-bit tensor ([outer,] batch, token, head, column) that is aligned as
/// GpuCall::aligned_input makes it, and not empty.
CUtensorMap make_tile_map(const TensorView& view, int tile_tokens);

/// The same for a varlen batch, but each copy chooses how many of the tile's tokens exist (see
/// `varlen_origin`): the others are read as zeros and not written, as if past the tensor's end.
CUtensorMap make_varlen_map(const TensorView& view, int tile_tokens);

}  // namespace longwave
