// The vocabulary that operator rules are written in.
#pragma once

#include "ir/leaves.h"
#include "ir/sizes.h"
#include "primitives/autograd.h"
#include "primitives/complex.h"
#include "primitives/control.h"
#include "primitives/effects.h"
#include "primitives/elementwise.h"
#include "primitives/indexing.h"
#include "primitives/movement.h"
#include "primitives/reductions.h"
