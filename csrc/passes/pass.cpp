#include "passes/pass.h"

#include <cstdlib>
#include <string>
#include <unordered_map>

#include "ir/walk.h"

namespace oge {
namespace {

bool isSkipped(const Pass& pass) {
  const char* setting = std::getenv("ONNX_GRAD_EXT_SKIP");  // NOLINT(concurrency-mt-unsafe)
  if (!pass.optional || setting == nullptr) return false;
  const std::string names = std::string(",") + setting + ",";
  return names == ",all," || names.find(std::string(",") + pass.name + ",") != std::string::npos;
}

/// A hash of the primitives and their wiring. Loops and random draws get a new identity in every
/// pass, so comparing the outputs would report changes where there are none.
size_t structureOf(const Exprs& outputs) {
  std::unordered_map<const Node*, size_t> hashes;
  const auto mixed = [&](size_t hash, const Exprs& values) {
    for (const Expr x : values) {
      hash = (hash ^ (hash >> 29U) ^ hashes[&x.node()]) * 0x9e3779b97f4a7c15U + x.value()->index;
    }
    return hash;
  };
  for (const Node* node : reachableNodes(outputs)) {
    size_t hash = mixed(std::hash<const void*>()(node->op), node->inputs);
    for (const Block* block : node->blocks) hash = mixed(hash, block->results);
    hashes[node] = hash;
  }
  return mixed(0, outputs);
}

}  // namespace

Program runPasses(Program program, const std::vector<Pass>& passes) {
  size_t structure = structureOf(program.outputs);
  for (const Pass& pass : passes) {
    if (isSkipped(pass)) continue;
    Program next = pass.run(program);
    const size_t before = structure;
    if (next.outputs != program.outputs) structure = structureOf(next.outputs);
    next.changedBy = std::move(program.changedBy);
    if (structure != before) next.changedBy.emplace_back(pass.name);
    program = logged(pass.name, std::move(next));
  }
  return program;
}

}  // namespace oge
