#include "pipeline/state.h"

#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "backends/aten/evaluate.h"
#include "ir/leaves.h"
#include "ir/walk.h"
#include "pipeline/pipeline.h"
#include "primitives/complex.h"
#include "primitives/control_nodes.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

/// `keep` has an entry for each of the last items.
template <class T>
std::vector<T> kept(const std::vector<T>& items, const std::vector<bool>& keep) {
  const size_t first = items.size() - keep.size();
  std::vector<T> result;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i < first || keep[i - first]) result.push_back(items[i]);
  }
  return result;
}

Program withOutputs(const Program& program, const std::vector<bool>& keep) {
  return {program.inputs, kept(program.outputs, keep), kept(program.outputNames, keep)};
}

}  // namespace

bool isZeros(const Bytes& bytes) {
  const auto* first = static_cast<const char*>(bytes.data);
  // Each byte equals the one before it.
  return bytes.size == 0 || (*first == 0 && std::memcmp(first, first + 1, bytes.size - 1) == 0);
}

bool isUnchanged(Expr output, Expr input) {
  if (output.is(prim::from_pairs)) output = output.node()[0];
  while (output.is(prim::check)) output = output.node()[0];
  if (!output.is(prim::branch)) return output == input;
  return std::ranges::all_of(output.node().blocks, [&](const Block* side) {
    return isUnchanged(side->results[output.value()->index], input);
  });
}

std::vector<bool> liveState(const Program& recorded, std::vector<bool> wanted) {
  const size_t first = recorded.inputs.size() - wanted.size();
  for (std::vector<bool> known; known != wanted;) {
    known = wanted;
    const Program needed = neededPart(withOutputs(recorded, known));
    const std::vector<const Node*> nodes = reachableNodes(needed.outputs);
    const std::unordered_set<const Node*> used(nodes.begin(), nodes.end());
    for (size_t i = 0; i < wanted.size(); ++i) {
      if (used.contains(&needed.inputs[first + i].node())) wanted[i] = true;
    }
  }
  return wanted;
}

std::vector<std::string> earlierGradients(const Program& program) {
  constexpr size_t kMostListed = 5;
  std::vector<std::string> names;
  for (const Node* node : reachableNodes(program.outputs)) {
    const bool isStored = node->op == &prim::weight || (node->op == &prim::input && node->payload);
    if (isStored && node->text("name").ends_with(".grad") && !isZeros(node->data<Bytes>())) {
      names.push_back(node->text("name"));
    }
  }
  if (names.empty()) return {};
  const std::string more =
      names.size() > kMostListed ? c10::str(" and ", names.size() - kMostListed, " more") : "";
  names.resize(std::min(names.size(), kMostListed));
  return {c10::Join(", ", names) + more +
          " held a gradient before the export. The file holds it too, and adds to it as forward "
          "would. Call zero_grad() first if that is not meant."};
}

void Stateful::prune(bool always) {
  std::vector<bool> keep(initial.size());
  if (always || liveState(program, keep) != keep) keep = liveState(program, isWeight);
  keepOnly(keep);
}

void Stateful::keepOnly(const std::vector<bool>& keep) {
  program = withOutputs(program, keep);
  program.inputs = kept(program.inputs, keep);
  initial = kept(initial, keep);
  isWeight = kept(isWeight, keep);
}

Program Stateful::withoutNext() const {
  return withOutputs(program, std::vector<bool>(initial.size()));
}

std::vector<at::Tensor> Stateful::firstInputs(std::vector<at::Tensor> arguments) const {
  arguments.insert(arguments.end(), initial.begin(), initial.end());
  return arguments;
}

std::vector<at::Tensor> Stateful::secondInputs(std::vector<at::Tensor> arguments) const {
  std::vector<at::Tensor> inputs = firstInputs(std::move(arguments));
  for (at::Tensor& x : inputs) x = x.detach().cpu();
  const std::vector<at::Tensor> results = evaluate(program, inputs);
  std::copy_n(results.rbegin(), initial.size(), inputs.rbegin());
  return inputs;
}

}  // namespace oge
