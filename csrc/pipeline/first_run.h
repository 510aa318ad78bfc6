// The form that state has in a file. Each piece is a required input that starts as zeros, because
// most runtimes take an input with an initializer for a constant.
//
//   inputs   x, w, m, started      m starts as zeros, so nothing is stored for it.
//   w = started ? w : w.first      A first run fails if it is given a w that is not zeros.
//   outputs  y, w.next, m.next, started.next = true
//
// With several methods, the pieces that the same methods write share a flag.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "backends/onnx/target.h"
#include "ir/primitive.h"

namespace oge {

/// For each piece of a model's state, the exported methods that write it.
using Writers = std::map<std::string, std::set<std::string>>;

/// Says that a program is one of several methods of a model, whose files share their state.
struct Sharing {
  std::string method;
  Writers writers;
};

/// The names of the state whose next value may differ from the one that the program is given.
std::vector<std::string> writtenState(const Program& program);

struct FileForm {
  Program program;
  /// The state that it takes or gives, and last the flags.
  std::vector<std::string> state;
};

/// Its state is plain inputs, as for a file that stores no weights.
FileForm withoutFirstValues(const Program& optimised);
/// One of several methods takes only the state that it reads, and gives only what it writes.
FileForm withFirstValues(const Program& optimised, const Target& target, const Sharing* sharing);

}  // namespace oge
