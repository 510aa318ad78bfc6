// Precompiled for the bindings.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include "precompiled_torch.h"
