#pragma once

#include <map>
#include <string>
#include <vector>

#include "ir/leaves.h"

namespace oge {

/// Declares the inputs of one program, so that dynamic axes of one name have one size.
class InputList {
 public:
  /// What becomes of a name to which the example gives two sizes. PyTorch's export call allows
  /// that, and such axes get names of their own.
  enum class OnClash : uint8_t { Refuse, Rename };

  /// `initial` is the first value of an input that is state.
  Expr add(const std::string& name, DType dtype, std::vector<Axis> axes, OnClash onClash,
           std::shared_ptr<const Bytes> initial = nullptr);
  const Exprs& values() const { return values_; }

 private:
  Exprs values_;
  /// The first axis of each name.
  std::map<std::string, Axis> named_;
};

}  // namespace oge
