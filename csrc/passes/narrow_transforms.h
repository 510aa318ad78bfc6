#pragma once

#include "ir/builder.h"

namespace oge {

/// Leaves out of each Fourier transform the elements that are known to be zero, and those that
/// nothing reads. A spectral convolution keeps a few modes, and so needs a small part of both of
/// its transforms. It runs before splitComplex.
Program narrowTransforms(const Program& program);

}  // namespace oge
