// The attributes of a module that a method changes, as state.
//
//   self.calls += 1        The first import shows that `calls` changes. The second gives it an
//   return x * self.calls  input, and its last value is the output "calls.next".
//
// What may be None, as a .grad may, has a second input "NAME.exists". A change that no tensor can
// hold, such as a list that grows, makes the attribute an error to read.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "ir/inputs.h"
#include "pipeline/state.h"
#include "staging/memory.h"

namespace oge::script {

class Attributes {
 public:
  /// Gives inputs to what earlier imports have shown to change. `tensors` has the real ones.
  void enter(Memory& memory, const Item& module, const std::map<Variable*, at::Tensor>& tensors);
  /// Adds the inputs and their next values. Returns false if the import must be made again.
  bool leave(Memory& memory, Stateful& result);
  /// How often an import has found new changes. Imports of several methods may share this object.
  int findings() const { return findings_; }

 private:
  struct Slot {
    std::string name;
    std::function<Item()> get;
    std::function<void(const Item&)> set;
    bool isWeight = false;
    Item before = {};
  };
  struct Form {
    Item::Kind kind = Item::Kind::None;
    DType dtype = DType::Float;
    /// Dynamic ones are -1.
    Ints sizes = {};
    bool optional = false;
    bool operator==(const Form&) const = default;
  };

  void findSlots(Memory& memory, const Item& item, const std::string& name);
  void declare(Memory& memory, const Slot& slot, const Form& form, at::Tensor initial);
  static void widen(Memory& memory, Form& form, const Item& item);

  int findings_ = 0;
  std::map<std::string, Form> forms_;
  /// The lists and dicts that change their lengths.
  std::set<std::string> resized_;
  std::vector<Slot> slots_;
  /// Each with its name and its first length.
  std::map<Container*, std::pair<std::string, size_t>> containers_;
  InputList inputs_;
  std::vector<at::Tensor> initial_;
};

}  // namespace oge::script
