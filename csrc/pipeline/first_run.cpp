#include "pipeline/first_run.h"

#include <algorithm>
#include <unordered_set>

#include "backends/onnx/capabilities.h"
#include "ir/rewriter.h"
#include "ir/walk.h"
#include "pipeline/pipeline.h"
#include "pipeline/state.h"
#include "primitives/all.h"

namespace oge {
namespace {

const std::string& nameOfInput(Expr x) { return x.node().text("name"); }

Exprs stateOf(const Program& program) {
  Exprs state = program.inputs;
  std::erase_if(state, [](Expr x) { return !x.node().payload; });
  return state;
}

bool startsAsZeros(Expr piece) {
  Ints declared = piece.node().integers("sizes");
  std::ranges::replace(declared, -1, 0);
  return declared == piece.node().integers("first_sizes") && isZeros(piece.node().data<Bytes>());
}

Expr firstValue(Expr piece) {
  const Node& node = piece.node();
  const Ints& sizes = node.integers("first_sizes");
  if (isZeros(node.data<Bytes>())) return zeros(toShape(sizes), piece.dtype());
  return weight(nameOfInput(piece) + ".first", piece.dtype(), sizes,
                std::static_pointer_cast<const Bytes>(node.payload));
}

/// Whether each piece is zeros, with 0 for each dynamic size.
Expr areZeros(const Exprs& pieces) {
  Expr total = scalar(0, DType::Float);
  for (const Expr x : pieces) {
    const Expr size = roughSum(abs(cast(x, promote(x.dtype(), DType::Float))), allAxes(x));
    total = total + cast(size, DType::Float);
    for (const Expr each : x.shape()) {
      if (!each.integer()) total = total + cast(each, DType::Float);
    }
  }
  return eq(total, 0);
}

/// Without an If. On a first run, a piece with a dynamic size has no elements.
Expr givenOrFirst(Expr started, Expr given) {
  const Expr first = firstValue(given);
  if (given.shape() == first.shape()) return where(started, given, first);
  Shape sizes = given.shape();
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis].integer()) continue;
    sizes[axis] = sizes[axis] + cast(~started, DType::Int64) * first.shape()[axis];
  }
  return reshape(slice(concat({flatten(given), flatten(first)}, 0), 0, 0, numel(sizes)), sizes);
}

/// The values that a run starts from.
Exprs presentValues(Expr flag, const Exprs& pieces, const Target& target) {
  const std::string message =
      "a first run must get zeros as state. To go on from other state, feed all of it, and true "
      "as '" +
      nameOfInput(flag) + "'";
  Exprs values;
  if (!supports(target, can::branchForSpeed)) {
    const Expr started = checked(flag, flag | areZeros(pieces), message);
    for (const Expr x : pieces) values.push_back(givenOrFirst(started, x));
    return values;
  }
  const Exprs holds = branch(
      flag, [] { return Exprs{true}; }, [&] { return Exprs{areZeros(pieces)}; });
  for (const Expr x : pieces) values.push_back(firstValue(x));
  return branch(
      checked(flag, holds[0], message), [&] { return pieces; }, [&] { return values; });
}

/// The pieces that one flag speaks for.
struct Group {
  /// Those that the program reads.
  Exprs pieces;
  bool isWritten = false;
};

std::string flagName(const Program& program, const std::set<std::string>& writers) {
  std::string name = "started";
  for (const std::string& method : writers) name += "." + method;
  const auto isTaken = [&] {
    return std::ranges::count(program.inputs, name, nameOfInput) > 0 ||
           std::ranges::count(program.outputNames, name) > 0 ||
           std::ranges::count(program.outputNames, name + ".next") > 0;
  };
  while (isTaken()) name += "_";
  return name;
}

bool writes(const Sharing* sharing, Expr piece) {
  if (sharing == nullptr) return true;
  const auto found = sharing->writers.find(nameOfInput(piece));
  return found != sharing->writers.end() && found->second.contains(sharing->method);
}

/// For each output, the piece of state whose next value it is, or nothing.
Exprs piecesOfOutputs(const Program& program) {
  std::map<std::string, Expr> byOutput;
  for (const Expr x : stateOf(program)) byOutput[nameOfInput(x) + ".next"] = x;
  Exprs pieces;
  for (const std::string& name : program.outputNames) pieces.push_back(byOutput[name]);
  return pieces;
}

/// Without the next values of the state that it does not write.
Program withWrittenAlone(const Program& program, const Sharing& sharing) {
  const Exprs pieces = piecesOfOutputs(program);
  Program kept{program.inputs, {}, {}};
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i] && !writes(&sharing, pieces[i])) continue;
    kept.outputs.push_back(program.outputs[i]);
    kept.outputNames.push_back(program.outputNames[i]);
  }
  return neededPart(kept);
}

}  // namespace

std::vector<std::string> writtenState(const Program& program) {
  const Exprs pieces = piecesOfOutputs(program);
  std::vector<std::string> names;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (pieces[i] && !isUnchanged(program.outputs[i], pieces[i])) {
      names.push_back(nameOfInput(pieces[i]));
    }
  }
  return names;
}

FileForm withoutFirstValues(const Program& optimised) {
  FileForm form{optimised, {}};
  for (const Expr x : stateOf(optimised)) form.state.push_back(nameOfInput(x));
  return form;
}

FileForm withFirstValues(const Program& optimised, const Target& target, const Sharing* sharing) {
  const Exprs state = stateOf(optimised);
  if (state.empty()) return {optimised, {}};
  const OriginScope origin(Origin{.op = "the state", .scope = "state"});
  const bool isAlone = sharing == nullptr;
  FileForm form{isAlone ? optimised : withWrittenAlone(optimised, *sharing), {}};
  const std::vector<const Node*> nodes = reachableNodes(form.program.outputs);
  const std::unordered_set<const Node*> read(nodes.begin(), nodes.end());

  Rewriter rewriter;
  std::map<std::set<std::string>, Group> groups;
  Exprs inputs(optimised.inputs.begin(), optimised.inputs.end() - std::ssize(state));
  for (const Expr x : state) {
    const std::string& name = nameOfInput(x);
    if (!isAlone && !sharing->writers.contains(name)) {
      rewriter.substitute(x, firstValue(x));
      continue;
    }
    const bool isRead = read.contains(&x.node()), isWritten = writes(sharing, x);
    if (isRead || isAlone) inputs.push_back(x);
    if (isRead || isWritten) form.state.push_back(name);
    // A method that only writes a piece must still tell the others that it has.
    if (startsAsZeros(x) || !(isRead || (isWritten && !isAlone))) continue;
    Group& group = groups[isAlone ? std::set<std::string>() : sharing->writers.at(name)];
    group.isWritten = isWritten;
    if (isRead) group.pieces.push_back(x);
  }
  for (const auto& [methods, group] : groups) {
    const std::string& name = form.state.emplace_back(flagName(optimised, methods));
    if (group.isWritten) {
      form.program.outputs.push_back(integerScalar(1, DType::Bool));
      form.program.outputNames.push_back(name + ".next");
    }
    if (group.pieces.empty()) continue;
    inputs.push_back(input(name, DType::Bool, {}));
    const Exprs values = presentValues(inputs.back(), group.pieces, target);
    for (size_t i = 0; i < values.size(); ++i) rewriter.substitute(group.pieces[i], values[i]);
  }
  form.program.inputs = inputs;
  form.program = neededPart(rewriter(form.program));
  return form;
}

}  // namespace oge
