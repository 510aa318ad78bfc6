#include "frontends/eager/assumptions.h"

#include "primitives/all.h"
#include "primitives/nodes.h"

namespace oge {
namespace {

std::string shown(Expr size) {
  const std::string list = toString(Shape{size});
  return list.substr(1, list.size() - 2);
}

/// A comparison of sizes as text, or nothing.
std::string describe(Expr holds) {
  const bool negated = holds.is(prim::logical_not);
  const Node& n = (negated ? holds.node()[0] : holds).node();
  const char* relation = nullptr;
  if (n.op == &prim::equal) relation = negated ? " != " : " == ";
  if (n.op == &prim::less) relation = negated ? " >= " : " < ";
  if (n.op == &prim::less_equal) relation = negated ? " > " : " <= ";
  if (relation == nullptr || !isSizeLike(n[0]) || !isSizeLike(n[1])) return "";
  const std::string text = shown(n[0]) + relation + shown(n[1]);
  return text.find('%') == std::string::npos ? text : "";
}

/// As squeeze() assumes. That holds for nearly all sizes, also if a loop's steps change them.
bool isOtherThanOne(Expr holds) {
  if (!holds.is(prim::logical_not) || !holds.node()[0].is(prim::equal)) return false;
  const Node& n = holds.node()[0].node();
  return isSizeLike(n[0]) && isSizeLike(n[1]) && (n[0].integer() == 1 || n[1].integer() == 1);
}

}  // namespace

void Assumptions::add(Expr holds, const std::string& reason, bool narrows) {
  if (holds.integer() == 1 || known_.contains(holds)) return;
  const std::string condition = describe(holds);
  const std::string text = condition.empty() ? reason : condition + ", so that " + reason;
  const Builder& builder = Builder::current();
  if (builder.block() != builder.root() && checkInBlock) {
    if (narrows) note(text, builder.origin());
    if (narrows && holds.node().block != builder.root() && !isOtherThanOne(holds)) ++localCount;
    return checkInBlock(holds, Refusal(builder.origin(), text, "").summary());
  }
  known_.insert(holds);
  all_.push_back({holds, text, builder.origin(), narrows});
}

void Assumptions::mayShare(const Variable* source, const Variable* copy, Expr apart,
                           bool apartInExample) {
  for (const auto& [one, other] : {std::pair(source, copy), std::pair(copy, source)}) {
    twins_.emplace(one->root, Twin{other->root, other->root->state.version, apart, apartInExample,
                                   Builder::current().origin()});
  }
}

void Assumptions::willUse(const Variable* tensor) {
  const auto [first, last] = twins_.equal_range(tensor->root);
  for (auto it = first; it != last; ++it) {
    const Twin& twin = it->second;
    if (twin.other->state.version == twin.version) continue;
    const OriginScope scope(twin.origin);
    if (!twin.apartInExample) {
      refuse("it makes no copy only because a dynamic size is 1, and one of the two is written to",
             "Write to a clone(), or export with an example whose dynamic sizes are not 1.");
    }
    add(twin.apart, "a tensor that is written to is a copy");
  }
}

Exprs Assumptions::guard(Exprs outputs) const {
  if (all_.empty()) return outputs;
  // One check for each on a scalar, so that an output is passed over only once.
  Expr holds = true;
  std::string message;
  for (const Assumption& each : all_) {
    const OriginScope scope(each.origin);
    message = Refusal(each.origin, "the file needs that " + each.text, "").summary();
    holds = holds & checked(each.holds, each.holds, message);
  }
  // A run may ask for any one output, so each waits for the checks.
  const OriginScope scope(all_.back().origin);
  for (Expr& output : outputs) output = checked(output, holds, message);
  return outputs;
}

}  // namespace oge
