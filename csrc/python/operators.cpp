#include <pybind11/stl.h>

#include "ops/table.h"
#include "python/bindings.h"

namespace oge::python {

void bindOperators(pybind11::module_& module) {
  module.def("operator_names", [] {
    std::vector<std::string> names;
    for (const auto& entry : operators().rules()) names.push_back(entry.first);
    return names;
  });
  module.def("operator_refusals", [] { return operators().refusals(); });
}

}  // namespace oge::python
