#include "ir/builder.h"

#include <algorithm>
#include <bit>
#include <deque>
#include <unordered_map>
#include <unordered_set>

#include "ir/leaves.h"
#include "ir/sizes.h"
#include "ir/walk.h"

namespace oge {
namespace {

thread_local Builder* currentBuilder = nullptr;

/// Some twenty times what the gradient of a large language model takes.
constexpr size_t kMostNodes = 5'000'000;

void mix(size_t& hash, size_t more) {
  hash ^= more + 0x9e3779b97f4a7c15U + (hash << 6U) + (hash >> 2U);
}

// Doubles count by their bits: -0.0 is not 0.0, and a NaN is itself.
struct HashAttribute {
  size_t operator()(int64_t value) const { return static_cast<size_t>(value); }
  size_t operator()(double value) const { return std::bit_cast<uint64_t>(value); }
  size_t operator()(const std::string& value) const { return std::hash<std::string>()(value); }
  template <class T>
  size_t operator()(const std::vector<T>& values) const {
    size_t hash = values.size();
    for (const T value : values) mix(hash, (*this)(value));
    return hash;
  }
};

size_t hashOf(const Node& node) {
  size_t hash = std::hash<const void*>()(node.op);
  mix(hash, std::hash<const void*>()(node.payload.get()));
  for (const Expr x : node.inputs) mix(hash, std::hash<Expr>()(x));
  for (const auto& entry : node.attributes) mix(hash, std::visit(HashAttribute{}, entry.second));
  return hash;
}

bool sameAttribute(const Attributes::value_type& a, const Attributes::value_type& b) {
  const auto* left = std::get_if<double>(&a.second);
  const auto* right = std::get_if<double>(&b.second);
  if (left == nullptr || right == nullptr) return a == b;
  return a.first == b.first && std::bit_cast<uint64_t>(*left) == std::bit_cast<uint64_t>(*right);
}

bool sameOperation(const Node& a, const Node& b) {
  return a.op == b.op && a.inputs == b.inputs && a.payload == b.payload &&
         std::equal(a.attributes.begin(), a.attributes.end(), b.attributes.begin(),
                    b.attributes.end(), sameAttribute);
}

/// Nodes that cannot fail at run time, and that types outside the current block may need.
bool floatsOutwards(const Node& node) {
  const Primitive* op = node.op;
  if (op == &prim::size_quotient) return node[1].integer().has_value();
  return op == &prim::constant || op == &prim::input || op == &prim::weight ||
         op == &prim::size_of || op == &prim::polynomial || op == &prim::size_relu ||
         op == &prim::size_broadcast;
}

Ints levelsOf(const Node& node, const Exprs& dependencies) {
  Ints levels;
  if (node.op == &prim::size_of) return levels;
  for (const Expr x : dependencies) {
    levels.insert(levels.end(), x.value()->levels.begin(), x.value()->levels.end());
  }
  if (node.op->levels != nullptr) node.op->levels(node, levels);
  std::sort(levels.begin(), levels.end());
  levels.erase(std::unique(levels.begin(), levels.end()), levels.end());
  return levels;
}

uint8_t variesOf(const Node& node, const Exprs& dependencies) {
  if (node.op == &prim::size_of && node[0].is(prim::input)) return kWithSizes;
  unsigned varies = node.op->varies;
  for (const Expr x : dependencies) varies |= x.value()->varies;
  for (const Block* block : node.blocks) {
    for (const Expr x : block->results) varies |= x.value()->varies;
  }
  return static_cast<uint8_t>(varies);
}

}  // namespace

struct Builder::State {
  std::deque<Node> nodes;
  std::deque<Value> values;
  std::deque<Block> blocks;
  std::deque<Origin> origins;
  std::unordered_multimap<size_t, const Node*> shared;
  /// The root, then the blocks that are being built.
  std::vector<const Block*> open;
  const Origin* origin = nullptr;

  bool isOpen(const Block* block) const {
    return static_cast<size_t>(block->depth) < open.size() && open[block->depth] == block;
  }

  const Node* find(const Node& node, size_t hash) const {
    const auto [first, last] = shared.equal_range(hash);
    for (auto it = first; it != last; ++it) {
      if (isOpen(it->second->block) && sameOperation(*it->second, node)) return it->second;
    }
    return nullptr;
  }

  const Block* blockFor(const Node& node) const {
    if (!floatsOutwards(node)) return open.back();
    int depth = 0;
    for (const Expr x : node.inputs) depth = std::max(depth, x.node().block->depth);
    return open.at(depth);
  }

  Node& store(Node made, Types types) {
    made.id = static_cast<int64_t>(nodes.size());
    made.block = blockFor(made);
    made.origin = origin;
    Node& node = nodes.emplace_back(std::move(made));
    const Exprs dependencies = node.dependencies();
    const bool active =
        node.op->alwaysActive ||
        (node.op->differentiable() &&
         std::any_of(dependencies.begin(), dependencies.end(), [](Expr x) { return x.active(); }));
    const uint8_t varies = variesOf(node, dependencies);
    const Ints levels = levelsOf(node, dependencies);
    for (Type& type : types) {
      Value& value = values.emplace_back();
      value.node = &node;
      value.index = node.outputs.size();
      value.active = active && isInexact(type.dtype);
      value.varies = varies;
      value.levels = levels;
      value.type = std::move(type);
      node.outputs.emplace_back(&value);
    }
    return node;
  }

  /// Gives each size that only run time knows a node of its own.
  void completeShape(Expr x) const {
    Shape& shape = x.value()->type.shape;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      Expr size = shape[axis];
      if (!size || !isOpen(size.node().block)) {
        shape[axis] = Expr();
        size = emit(prim::size_of, {x}, {{"axis", static_cast<int64_t>(axis)}});
      }
      expect(isSizeLike(size), "a size is an int64 scalar");
      // Inside a branch, a size may be non-negative only because of the branch's condition.
      if (open.size() == 1) size.value()->isSize = true;
      shape[axis] = size.asWeak();
    }
  }
};

Builder::Builder() : state_(std::make_unique<State>()) {
  state_->open.push_back(&state_->blocks.emplace_back());
  state_->origin = &state_->origins.emplace_back();
}

Builder::~Builder() = default;

Builder::Use::Use(Builder& builder) : previous_(currentBuilder) { currentBuilder = &builder; }
Builder::Use::~Use() { currentBuilder = previous_; }

Builder& Builder::current() {
  if (currentBuilder == nullptr) throw std::logic_error("no graph is being built on this thread");
  return *currentBuilder;
}

Exprs Builder::add(Node node) {
  node.outputs.clear();
  for (Expr& x : node.inputs) {
    expect(static_cast<bool>(x), "an operand is not None");
    expect(visible(x), "a value is used only within the block that computes it");
  }
  const auto hasParts = [](Expr x) { return isComplex(x.dtype()); };
  if (!node.op->takesComplex && std::ranges::any_of(node.inputs, hasParts)) {
    if (node.op->ofComplex == nullptr) refuseComplex();
    Exprs outputs = node.op->ofComplex(node);
    for (Expr& x : outputs) x = x.asWeak(false);
    return outputs;
  }
  if (node.op->fold != nullptr) {
    Exprs folded = node.op->fold(node);
    for (Expr& x : folded) x = x.asWeak(false);
    if (!folded.empty()) return folded;
  }
  const bool sharable = !node.op->unique && node.blocks.empty();
  const size_t hash = sharable ? hashOf(node) : 0;
  if (const Node* equal = sharable ? state_->find(node, hash) : nullptr) return equal->outputs;

  if (state_->nodes.size() >= kMostNodes) {
    refuse("its graph has more than " + std::to_string(kMostNodes) + " nodes",
           "Lower the option `unroll`, or export one iteration and repeat it outside the file.");
  }
  Types types = node.op->infer(node);
  const Node& stored = state_->store(std::move(node), std::move(types));
  if (sharable) state_->shared.emplace(hash, &stored);
  for (const Expr x : stored.outputs) state_->completeShape(x);
  return stored.outputs;
}

void Builder::forgetAllBut(const Exprs& roots) {
  const std::vector<const Node*> needed = reachableNodes(roots);
  std::erase_if(state_->shared, [&](const auto& entry) {
    const Node* node = entry.second;
    return node->result().rank() > 0 && !node->inputs.empty() &&
           !std::ranges::binary_search(needed, node->id, {}, &Node::id);
  });
}

const Block* Builder::root() const { return state_->open.front(); }
const Block* Builder::block() const { return state_->open.back(); }
bool Builder::visible(Expr x) const { return state_->isOpen(x.node().block); }
const Origin& Builder::origin() const { return *state_->origin; }

const Block* Builder::makeBlock(const Types& parameters,
                                const std::function<Exprs(const Exprs&)>& body) {
  Block& made = state_->blocks.emplace_back();
  made.parent = block();
  made.depth = made.parent->depth + 1;
  state_->open.push_back(&made);
  const auto close = [](State* state) { state->open.pop_back(); };
  const std::unique_ptr<State, decltype(close)> closer(state_.get(), close);

  for (const Type& type : parameters) {
    Node node;
    node.op = &prim::parameter;
    made.parameters.push_back(state_->store(std::move(node), {type}).result());
    state_->completeShape(made.parameters.back());
  }
  made.results = body(Exprs(made.parameters));

  std::unordered_set<Expr> seen;
  const auto capture = [&](Expr x) {
    expect(x && visible(x), "a block's results are values that it can see");
    if (x.node().block != &made && seen.insert(x).second) made.captures.push_back(x.asWeak(false));
  };
  for (const Expr x : made.results) capture(x);
  for (const Node* node : schedule(made.results, &made)) {
    for (const Expr x : node->dependencies()) capture(x);
  }
  return &made;
}

OriginScope::OriginScope(Origin origin) : previous_(Builder::current().state_->origin) {
  Builder::State& state = *Builder::current().state_;
  state.origin = &state.origins.emplace_back(std::move(origin));
}

OriginScope::OriginScope(const Node& node) : previous_(Builder::current().state_->origin) {
  if (node.origin != nullptr) Builder::current().state_->origin = node.origin;
}

OriginScope::~OriginScope() {
  if (currentBuilder != nullptr) currentBuilder->state_->origin = previous_;
}

Exprs emitAll(const Primitive& op, Exprs inputs, Attributes attributes,
              std::shared_ptr<const Payload> payload) {
  Node node;
  node.op = &op;
  node.inputs = std::move(inputs);
  node.attributes = std::move(attributes);
  node.payload = std::move(payload);
  return Builder::current().add(std::move(node));
}

Expr emit(const Primitive& op, Exprs inputs, Attributes attributes,
          std::shared_ptr<const Payload> payload) {
  return emitAll(op, std::move(inputs), std::move(attributes), std::move(payload)).at(0);
}

Exprs emitLike(const Node& node, Exprs inputs) {
  return emitAll(*node.op, std::move(inputs), node.attributes, node.payload);
}

int64_t wrapAxis(int64_t axis, int64_t rank) {
  const int64_t count = std::max<int64_t>(rank, 1);
  if (axis < -count || axis >= count) {
    refuse("axis " + std::to_string(axis) + " is out of range for a tensor of rank " +
               std::to_string(rank),
           "Check the ranks of the inputs.");
  }
  return axis < 0 ? axis + count : axis;
}

}  // namespace oge
