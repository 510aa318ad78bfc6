// For irfft2(y), where y is zeros but for y[:12, :12] and y[-12:, :12], of 64 x 33:
//
//   along the rows:     reads 24 of 64 rows, and 12 of 33 columns
//   along the columns:  reads 12 of 33 columns
//
// A narrowed transform slices its operand, and fills its result up with zeros. Those meet the
// model's own slices and zeros in simplify, and cancel.
#include "passes/narrow_transforms.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "ir/rewriter.h"
#include "ir/walk.h"
#include "passes/keep_checks.h"
#include "primitives/all.h"
#include "primitives/dft.h"
#include "primitives/nodes.h"
#include "primitives/rules.h"

namespace oge {
namespace {

constexpr int64_t kLongestAxis = 1 << 14, kLargestPartialBasis = 1 << 17;
constexpr int kFurthestBack = 64;

/// One flag for each position along an axis. It is empty for an axis that is dynamic or long.
using Flags = std::vector<bool>;

Flags uniformFlags(Expr x, int64_t axis, bool value) {
  const int64_t size = x.size(axis).integer().value_or(0);
  return Flags(size <= kLongestAxis ? size : 0, value);
}

bool isEmpty(Expr x) {
  return std::ranges::any_of(x.shape(), [](Expr size) { return isAll(size, 0); });
}

/// Raises to[i + shift] for each raised from[i], where there is such a place.
void raise(Flags& to, const Flags& from, int64_t shift) {
  for (int64_t i = std::max<int64_t>(-shift, 0); i < std::ssize(from) && i + shift < std::ssize(to);
       ++i) {
    if (from[i]) to[i + shift] = true;
  }
}

/// Position i on `axis` of an operand is position i + shift of the result.
struct Link {
  int64_t axis = 0, shift = 0;
};

/// How an axis of the result comes from operand `i`, if each position comes from one position.
std::optional<Link> linkOf(const Node& n, size_t i, int64_t axis) {
  const Expr x = n[i], y = n.result();
  if (n.op == &prim::permute) return Link{n.integers("order")[axis]};
  if (n.op->elementwise) {
    const int64_t own = axis + x.rank() - y.rank();
    return own >= 0 && x.size(own) == y.size(axis) ? std::optional(Link{own}) : std::nullopt;
  }
  if (!isOneOf(n, {&prim::concat, &prim::pad, &prim::slice, &prim::dft}) || x.rank() != y.rank())
    return {};
  if (n.integer("axis") != axis) return Link{axis};
  if (n.op == &prim::dft || (n.op == &prim::slice && n.integer("step") != 1)) return {};
  Expr shift = n.op == &prim::concat ? Expr(0) : n.op == &prim::pad ? n[1] : Expr();
  if (n.op == &prim::slice && n[1].integer()) shift = -n[1].integer().value_or(0);
  for (size_t before = 0; before < i; ++before) {
    const auto size = n[before].size(axis).integer();
    if (!size) return {};
    shift = shift + *size;
  }
  const auto fixed = shift ? shift.integer() : std::nullopt;
  return fixed ? std::optional(Link{axis, *fixed}) : std::nullopt;
}

/// Whether zero times x is certain to be zero. It knows the factors that transforms come with.
bool isFiniteFactor(Expr x, int reach = 6) {
  if (const auto number = x.number()) return std::abs(*number) < 1e6;
  const Node& n = x.node();
  if (n.op == &prim::cast) return !isInexact(n[0].dtype());
  if (reach == 0 || !isOneOf(n, {&prim::add, &prim::subtract, &prim::reshape, &prim::expand}))
    return false;
  return isFiniteFactor(n[0], reach - 1) && (!n.op->elementwise || isFiniteFactor(n[1], reach - 1));
}

/// Which positions of a value may hold something else than zeros.
class Support {
 public:
  const Flags& of(Expr x, int64_t axis, int reach = kFurthestBack) {
    const auto key = std::pair(x.value(), axis);
    if (!known_.contains(key)) known_[key] = find(x, axis, reach);
    return known_.at(key);
  }

 private:
  static bool isZero(Expr x) {
    const Node& n = x.node();
    if (n.op == &prim::complex) return isZero(n[0]) && isZero(n[1]);
    return isAll(x, 0) || isEmpty(x) || (n.op == &prim::expand && isZero(n[0]));
  }

  /// The operands that are zero wherever the result is. None, if that is not known.
  static std::vector<size_t> carriersOf(const Node& n) {
    if (n.op == &prim::multiply) {
      if (isFiniteFactor(n[1])) return {0};
      if (isFiniteFactor(n[0])) return {1};
    }
    if (isOneOf(n, {&prim::add, &prim::subtract, &prim::complex, &prim::concat})) {
      std::vector<size_t> each(n.inputs.size());
      std::iota(each.begin(), each.end(), 0);
      return each;
    }
    const bool keepsZeros = (n.op == &prim::pad && isZero(n[3])) ||
                            isOneOf(n, {&prim::slice, &prim::permute, &prim::dft, &prim::real,
                                        &prim::imag, &prim::conj, &prim::negate, &prim::cast});
    return keepsZeros ? std::vector<size_t>{0} : std::vector<size_t>{};
  }

  Flags find(Expr x, int64_t axis, int reach) {
    const Node& n = x.node();
    Flags flags = uniformFlags(x, axis, false);
    if (isZero(x) || flags.empty()) return flags;
    const std::vector<size_t> carriers = reach > 0 ? carriersOf(n) : std::vector<size_t>{};
    if (carriers.empty()) return uniformFlags(x, axis, true);
    for (const size_t i : carriers) {
      if (isZero(n[i])) continue;
      const auto link = linkOf(n, i, axis);
      if (!link || of(n[i], link->axis, reach - 1).empty()) return uniformFlags(x, axis, true);
      raise(flags, of(n[i], link->axis), link->shift);
    }
    return flags;
  }

  std::map<std::pair<const Value*, int64_t>, Flags> known_;
};

/// For each axis of the values that transforms give, and of those computed from them: which
/// positions are read.
std::unordered_map<Expr, std::vector<Flags>> demandOf(const Program& program,
                                                      const std::vector<const Node*>& nodes) {
  std::unordered_map<Expr, std::vector<Flags>> demand;
  const auto flagsFor = [](Expr x, bool value) {
    std::vector<Flags> flags;
    for (int64_t axis = 0; axis < x.rank(); ++axis) flags.push_back(uniformFlags(x, axis, value));
    return flags;
  };
  const auto follows = [&](Expr x) { return demand.contains(x); };
  const auto readWhole = [&](const Exprs& values) {
    for (const Expr x : values) {
      if (follows(x)) demand[x] = flagsFor(x, true);
    }
  };
  for (const Node* n : nodes) {
    const bool moves = n->op->elementwise ||
                       isOneOf(*n, {&prim::slice, &prim::permute, &prim::concat, &prim::pad});
    if (n->op == &prim::dft || (moves && std::ranges::any_of(n->inputs, follows))) {
      demand[n->result()] = flagsFor(n->result(), false);
    }
  }
  readWhole(program.outputs);
  for (const Node* n : nodes) {
    for (const Block* block : n->blocks) readWhole(block->results);
    if (!follows(n->result())) readWhole(n->inputs);
  }
  for (auto it = nodes.rbegin(); it != nodes.rend(); ++it) {
    const Node& n = **it;
    for (size_t i = 0; i < n.inputs.size() && follows(n.result()); ++i) {
      if (!follows(n[i]) || isEmpty(n.result())) continue;
      std::vector<Flags> read = flagsFor(n[i], true);
      for (int64_t axis = 0; axis < n.result().rank(); ++axis) {
        const Flags& wanted = demand[n.result()][axis];
        const auto link = linkOf(n, i, axis);
        if (!link || wanted.empty()) continue;
        read[link->axis] = uniformFlags(n[i], link->axis, false);
        raise(read[link->axis], wanted, -link->shift);
      }
      for (size_t axis = 0; axis < read.size(); ++axis) raise(demand[n[i]][axis], read[axis], 0);
    }
  }
  return demand;
}

Ints raisedIn(const Flags& flags) {
  Ints positions;
  for (int64_t i = 0; i < std::ssize(flags); ++i) {
    if (flags[i]) positions.push_back(i);
  }
  return positions;
}

/// Calls `visit` with the start, the length and the flag of each run of equal flags.
void forEachRun(const Flags& flags, const std::function<void(int64_t, int64_t, bool)>& visit) {
  for (auto first = flags.begin(); first != flags.end();) {
    const auto last = std::find(first, flags.end(), !*first);
    visit(first - flags.begin(), last - first, *first);
    first = last;
  }
}

Expr compacted(Expr z, int64_t axis, const Flags& flags) {
  return onParts(z, [&](Expr x) {
    Exprs parts;
    forEachRun(flags, [&](int64_t start, int64_t length, bool kept) {
      if (kept) parts.push_back(slice(x, axis, start, length));
    });
    return concat(parts, axis);
  });
}

Expr filledUp(Expr z, int64_t axis, const Flags& flags) {
  return onParts(z, [&](Expr x) {
    Exprs parts;
    int64_t used = 0;
    forEachRun(flags, [&](int64_t, int64_t length, bool kept) {
      parts.push_back(kept ? slice(x, axis, used, length)
                           : zeros(withSize(x.shape(), axis, length), x.dtype()));
      used += kept ? length : 0;
    });
    return concat(parts, axis);
  });
}

bool savesMuch(const Flags& flags) {
  const size_t kept = raisedIn(flags).size();
  return kept > 0 && 4 * kept <= 3 * flags.size();
}

Exprs narrowed(const Node& old, const Exprs& inputs, Support& support,
               const std::vector<Flags>& read) {
  const int64_t along = old.integer("axis");
  const auto direction = static_cast<Direction>(old.integer("direction"));
  std::map<int64_t, Flags> kept;
  Expr x = inputs[0];
  for (int64_t axis = 0; axis < x.rank(); ++axis) {
    Flags flags = support.of(old[0], axis);
    for (size_t i = 0; i < flags.size() && axis != along; ++i) flags[i] = flags[i] && read[axis][i];
    if (axis != along && savesMuch(flags)) x = compacted(x, axis, kept[axis] = flags);
  }
  const Flags& given = support.of(old[0], along);
  const Ints positions = raisedIn(given), frequencies = raisedIn(read[along]);
  const int64_t entries = std::ssize(positions) * std::ssize(frequencies);
  const int64_t n = inputs[1].integer().value_or(0);
  if (n > 0 && entries > 0 && entries <= kLargestPartialBasis &&
      (savesMuch(given) || savesMuch(read[along]))) {
    x = partialDft(compacted(x, along, given), along, n, positions, frequencies, direction);
    kept[along] = read[along];
  } else {
    x = dft(x, along, inputs[1], inputs[2], direction);
  }
  // The last axes first, so that a slice of rows, which comes first in an index, meets its own.
  for (auto it = kept.rbegin(); it != kept.rend(); ++it) x = filledUp(x, it->first, it->second);
  return {x};
}

}  // namespace

Program narrowTransforms(const Program& program) {
  const std::vector<const Node*> nodes = reachableNodes(program.outputs);
  const auto demand = demandOf(program, nodes);
  if (demand.empty()) return program;
  Support support;
  return Rewriter(
      [&](const Node& old, const Exprs& inputs) {
        return old.op == &prim::dft ? narrowed(old, inputs, support, demand.at(old.result()))
                                    : Exprs{};
      },
      keepChecks)(program);
}

}  // namespace oge
