#include "backends/onnx/failures.h"

#include <algorithm>

#include "backends/onnx/lowerings/common.h"
#include "ir/rewriter.h"
#include "passes/keep_checks.h"
#include "primitives/all.h"
#include "primitives/control_nodes.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

/// (holds): true. It asks for a shape that is impossible unless `holds`.
const Primitive kSurvives = {
    .name = "survives",
    .infer = inferSame,
};

/// Rewrites the program or a block, and finds whether all of its checks hold. A branch or a loop
/// with checks inside gets one more result, which tells that.
class Verdict {
 public:
  Rewriter rewriter{[this](const Node& old, const Exprs& inputs) { return rewrite(old, inputs); }};
  Expr holds = true;

 private:
  /// The block's results, and then its verdict.
  Exprs inlined(const Block& block, const Exprs& arguments) {
    Verdict inner;
    for (const Expr x : block.captures) inner.rewriter.substitute(x, rewriter(x));
    Exprs results = inner.rewriter.inlineBlock(block, arguments);
    results.push_back(inner.holds);
    return results;
  }

  Exprs ofLoop(const LoopView& view, const Exprs& inputs) {
    Exprs initial(inputs.begin() + 2, inputs.end());
    initial.emplace_back(true);
    const auto carried = static_cast<ptrdiff_t>(view.carriedCount());
    const auto body = [&](Expr step, const Exprs& given) {
      Exprs arguments{step, Expr(true).asWeak(false)};
      arguments.insert(arguments.end(), given.begin(), given.end() - 1);
      const Exprs results = inlined(view.body(), arguments);
      const auto scanned = results.begin() + 1 + carried;
      Step next{{results.begin() + 1, scanned}, {scanned, results.end() - 1}, results[0]};
      next.carried.push_back(given.back() & results.back());
      // With the values of a failed step, a while loop might never end.
      if (view.mayStopEarly()) next.proceed = next.proceed & results.back();
      return next;
    };
    Exprs outputs = loop(inputs[0], initial, body, inputs[1]);
    std::rotate(outputs.begin() + carried, outputs.begin() + carried + 1, outputs.end());
    return outputs;
  }

  Exprs rewrite(const Node& old, const Exprs& inputs) {
    if (old.op == &prim::check) holds = holds & inputs[1];
    if (old.blocks.empty() || !holdsCheck(&old)) return {};
    const auto side = [&](size_t i) { return [&, i] { return inlined(*old.blocks[i], {}); }; };
    Exprs outputs =
        old.op == &prim::loop ? ofLoop(LoopView(old), inputs) : branch(inputs[0], side(0), side(1));
    holds = holds & outputs.back();
    outputs.pop_back();
    return outputs;
  }
};

}  // namespace

Program showFailures(const Program& program) {
  if (std::ranges::none_of(schedule(program.outputs, Builder::current().root()), holdsCheck)) {
    return program;
  }
  Verdict verdict;
  Program shown = verdict.rewriter(program);
  const auto canBeNan = [](Expr x) { return isFloating(x.dtype()) && !isAll(numel(x.shape()), 0); };
  if (std::ranges::none_of(shown.outputs, canBeNan)) {
    shown.outputs[0] =
        checked(shown.outputs[0], emit(kSurvives, {verdict.holds}), "a run-time check has failed");
  }
  for (Expr& x : shown.outputs) {
    if (canBeNan(x)) x = x * (cast(verdict.holds, x.dtype()) / cast(verdict.holds, x.dtype()));
  }
  return shown;
}

void lowerSurvival(Lowerings& table) {
  table[&kSurvives] = {
      .onnx = [](const Node& n, OnnxEmitter& out) -> Names {
        // OpenVINO would skip a Reshape that it can see through.
        const Expr count = 2 - cast(n[0], DType::Int64);
        const std::string one =
            out.node("Reshape", {count, out.vector({count, Expr(1)})},
                     {{kNodeLabel, std::string("a run-time check has failed")}});
        return {out.node("Equal", {out.node("ReduceMin", {one}, {{"keepdims", 0}}), Expr(1)})};
      },
  };
}

}  // namespace oge
