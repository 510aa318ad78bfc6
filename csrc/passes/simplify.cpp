#include "passes/simplify.h"

namespace oge {

Program simplify(const Program& program) { return program; }

}  // namespace oge
