#include "frontends/eager/blocks.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "frontends/eager/bindings.h"
#include "ir/rewriter.h"
#include "primitives/all.h"

namespace oge {
namespace {

using Tensors = std::vector<at::Tensor>;

/// How to give a tensor the count of writes and the place in autograd that it has now.
std::function<void()> historyRestorer(const at::Tensor& tensor) {
  namespace impl = torch::autograd::impl;
  if (tensor.is_inference()) return [] {};
  const auto edge = tensor.grad_fn() ? impl::gradient_edge(tensor) : torch::autograd::Edge();
  return [tensor, edge, version = tensor._version()] {
    auto counter = impl::version_counter(tensor);
    counter.set_version(version);
    if (edge.function) impl::set_gradient_edge(tensor, edge);
  };
}

/// The gradient of one result of a Function, from the block that its backward was recorded in.
/// The rule's inputs are the Function's, and then the block's captures.
GradientRule ruleFrom(const Block* block, size_t output, Expr edge,
                      const std::vector<bool>& given) {
  return [=](const Exprs& in, Expr result, Expr g) {
    Rewriter rewriter;
    for (size_t i = 0; i < block->captures.size(); ++i) {
      const Expr capture = block->captures[i];
      rewriter.substitute(capture, capture == edge ? result : in[given.size() + i]);
    }
    Exprs seeds;
    for (size_t i = 0; i < block->parameters.size(); ++i) {
      const Expr like = block->parameters[i];
      Shape shape;
      for (const Expr size : like.shape()) {
        const auto found = std::ranges::find(block->captures, size);
        const bool captured = found != block->captures.end();
        shape.push_back(captured ? in[given.size() + (found - block->captures.begin())] : size);
      }
      seeds.push_back(i == output ? g : zeros(shape, like.dtype()));
    }
    const Exprs results = rewriter.inlineBlock(*block, seeds);
    Exprs gradients(in.size());
    for (size_t i = 0, next = 0; i < given.size(); ++i) {
      if (given[i]) gradients[i] = results[next++];
    }
    return gradients;
  };
}

}  // namespace

Savepoint::Savepoint(Recorder& recorder)
    : recorder_(recorder),
      outer_(std::exchange(recorder.bindings().savepoint, this)),
      trial_(recorder.stager().memory()) {}

Savepoint::~Savepoint() {
  const Recorder::Pause pause(recorder_);
  journal_.rollBack();
  log_.rollBack();
  recorder_.bindings().savepoint = outer_;
}

void Savepoint::willUse(const at::Tensor& tensor, bool writes) {
  const Variable* variable = recorder_.bindings().find(tensor);
  if (variable == nullptr) {
    if (!journal_.wasMade(tensor) && storageOf(tensor) != nullptr) adopted.push_back(tensor);
    return;
  }
  if (outer_ != nullptr) outer_->willUse(tensor, writes);
  if (trial_.isOld(variable) && tensor.requires_grad() &&
      seenUsed_.insert(tensor.unsafeGetTensorImpl()).second) {
    sources.push_back(tensor);
  }
  if (!writes || !trial_.isOld(variable->root)) return;
  const at::Tensor base = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
  if (!seenWritten_.insert(base.unsafeGetTensorImpl()).second) return;
  written.push_back(base);
  journal_.watch(base);
  log_.add(historyRestorer(base));
}

void attachBackward(Recorder& recorder, const Tensors& inputs, const Tensors& outputs,
                    const std::function<Tensors(const Tensors&)>& backward) {
  Exprs operands;
  for (const at::Tensor& x : inputs) operands.push_back(recorder.valueOf(x));
  Exprs edges;
  Types types;
  for (const at::Tensor& y : outputs)
    types.push_back(typeOf(edges.emplace_back(recorder.valueOf(y))));

  std::vector<bool> given;
  const Block* block = Builder::current().makeBlock(types, [&](const Exprs& parameters) {
    Savepoint savepoint(recorder);
    Tensors seeds;
    for (size_t i = 0; i < outputs.size(); ++i) {
      const Recorder::Pause pause(recorder);
      seeds.push_back(at::ones_like(outputs[i]).requires_grad_().clone());
      recorder.bind(seeds.back(), tap(parameters[i]));
    }
    Exprs results;
    for (const at::Tensor& g : backward(seeds)) {
      given.push_back(g.defined());
      if (g.defined()) results.push_back(recorder.valueOf(g));
    }
    return results;
  });
  expect(given.size() == inputs.size(), "a Function's backward gives a value for each input");

  for (size_t i = 0; i < outputs.size(); ++i) {
    Exprs all = operands;
    for (const Expr capture : block->captures) {
      const bool isOutput = std::ranges::count(edges, capture) != 0;
      if (isOutput && outputs.size() > 1) refuse("a Function with several results saves one");
      all.push_back(isOutput ? stopGradient(capture) : capture);
    }
    Variable::State& state = recorder.stager().memory().change(recorder.variableOf(outputs[i]));
    state.value = state.edge =
        tap(withGradient(stopGradient(edges[i]), all, ruleFrom(block, i, edges[i], given)));
    state.isLeaf = false;
    recorder.bindings().renewEdge(outputs[i]);
  }
}

}  // namespace oge
