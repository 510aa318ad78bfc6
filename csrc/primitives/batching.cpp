#include "primitives/batching.h"

#include <algorithm>

#include "primitives/all.h"

namespace oge {
namespace {

constexpr const char* kRaggedSize = "a size would differ from one sample to the next";

Ints shifted(Ints axes) {
  for (int64_t& axis : axes) ++axis;
  return axes;
}

Exprs emitShifted(const Batch& b, Exprs inputs) {
  Attributes attributes = b.node.attributes;
  if (b.node.has("axis")) attributes["axis"] = b.axis();
  if (b.node.has("axes")) attributes["axes"] = shifted(b.node.integers("axes"));
  return emitAll(*b.node.op, std::move(inputs), std::move(attributes), b.node.payload);
}

}  // namespace

void refuseUnderVmap(const std::string& problem) {
  refuse("under vmap, " + problem, "Write this step for the whole batch, outside vmap.");
}

Expr Batch::whole(size_t i) const {
  return mapped[i] ? inputs[i] : expand(inputs[i], all(inputs[i].shape()));
}

Expr Batch::aligned(size_t i, int64_t rank) const {
  if (!mapped[i]) return inputs[i];
  Shape shape = inputs[i].shape();
  shape.insert(shape.begin() + 1, rank + 1 - inputs[i].rank(), Expr(1));
  return reshape(inputs[i], shape);
}

Expr Batch::shared(size_t i) const {
  if (mapped[i]) refuseUnderVmap(kRaggedSize);
  return inputs[i];
}

Exprs Batch::sharedFrom(size_t first) const {
  Exprs sizes;
  for (size_t i = first; i < inputs.size(); ++i) sizes.push_back(shared(i));
  return sizes;
}

Expr Batch::resultSize(int64_t axis) const {
  const Expr size = renewed(node.result().size(axis));
  if (size.rank() != 0) refuseUnderVmap(kRaggedSize);
  return size;
}

Shape Batch::all(Shape sample) const {
  sample.insert(sample.begin(), count);
  return sample;
}

bool Batch::onlyFirst() const {
  return std::find(mapped.begin() + 1, mapped.end(), true) == mapped.end();
}

Exprs batchElementwise(const Batch& b) {
  Exprs inputs;
  for (size_t i = 0; i < b.inputs.size(); ++i)
    inputs.push_back(b.aligned(i, b.node.result().rank()));
  return emitLike(b.node, inputs);
}

Exprs batchAlongAxes(const Batch& b) {
  Exprs inputs = b.sharedFrom(1);
  inputs.insert(inputs.begin(), b[0]);
  return emitShifted(b, inputs);
}

Exprs batchAllOperands(const Batch& b) {
  Exprs inputs;
  for (size_t i = 0; i < b.inputs.size(); ++i) inputs.push_back(b.whole(i));
  return emitShifted(b, inputs);
}

Exprs mergedIntoBatch(const Batch& b, size_t images) {
  Exprs inputs;
  for (size_t i = 0; i < b.inputs.size(); ++i) {
    inputs.push_back(i < images ? flatten(b.whole(i), 0, 1) : b.shared(i));
  }
  return {unflatten(emitLike(b.node, inputs).front(), 0, {b.count, b.whole(0).size(1)})};
}

Expr sumMatrixProducts(const Batch& b) {
  if (!b.mapped[0]) return matmul(b[0], sum(b[1], Ints{0}));
  if (!b.mapped[1]) return matmul(sum(b[0], Ints{0}), b[1]);
  // The samples join the axis that is summed over.
  return matmul(flatten(moveAxis(b[0], 0, -2), -2, -1), flatten(moveAxis(b[1], 0, -3), -3, -2));
}

Expr sumKernelGradients(const Batch& b) {
  Exprs inputs = b.inputs;
  for (size_t i = 0; i < 2; ++i) {
    if (!b.mapped[i]) continue;
    inputs[i] = b.mapped[1 - i] ? flatten(b[i], 0, 1) : sum(b[i], Ints{0});
  }
  return emitLike(b.node, inputs).front();
}

}  // namespace oge
