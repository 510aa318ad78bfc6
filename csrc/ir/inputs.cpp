#include "ir/inputs.h"

namespace oge {

Expr InputList::add(const std::string& name, DType dtype, std::vector<Axis> axes, OnClash onClash,
                    std::shared_ptr<const Bytes> initial) {
  for (Axis& axis : axes) {
    while (!axis.name.empty()) {
      const Axis& first = named_.try_emplace(axis.name, axis).first->second;
      if (first.size == axis.size) {
        axis.sameAs = first.sameAs;
        break;
      }
      if (onClash == OnClash::Refuse) {
        throw onnx_grad_ext::ExportError(
            "the dynamic size '" + axis.name + "' is given as both " + std::to_string(first.size) +
            " and " + std::to_string(axis.size) + ". Sizes that may differ need different names.");
      }
      axis.name += "_" + std::to_string(values_.size());
    }
  }
  const Expr x = values_.emplace_back(input(name, dtype, axes, std::move(initial)));
  for (size_t i = 0; i < axes.size(); ++i) {
    if (!axes[i].name.empty()) named_.at(axes[i].name).sameAs = x.shape()[i];
  }
  return x;
}

}  // namespace oge
