#pragma once

namespace longwave::based {

/// Registers a thread, if the main kernel's 384 threads share a multiprocessor's equally.
inline constexpr int kFullRegisters = 168;

/// The constants that differ by architecture. sm80/chunk.cu and sm90/chunk.cu specialise it with:
///
///     kStateUpdateUnroll   the unroll factor of the state update's loop over 16 tokens
///     kForwardRegisters    the registers a thread with which the main forward kernel is launched
template <class Arch>
struct Tuning;

}  // namespace longwave::based
