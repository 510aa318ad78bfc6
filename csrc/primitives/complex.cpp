#include "primitives/complex.h"

#include "primitives/all.h"
#include "primitives/batching.h"
#include "primitives/rules.h"

namespace oge {
namespace {

Types inferPart(const Node& n) { return {{partOf(n[0].dtype()), n[0].shape()}}; }

template <size_t Part>
Exprs foldPart(const Node& n) {
  const Node& source = n[0].node();
  if (source.op == &prim::complex) return {expand(source[Part], n[0].shape())};
  if (source.op == &prim::conj) return {Part == 0 ? real(source[0]) : -imag(source[0])};
  if (source.op == &prim::from_pairs) return {select(source[0], -1, Part)};
  return {};
}

void requireParts(DType dtype) {
  if (dtype == DType::Float || dtype == DType::Double) return;
  refuse("complex numbers of half precision are not supported", "Convert to float32 first.");
}

Exprs batchLastAxis(const Batch& b) { return emitLike(b.node, b.inputs); }

/// Undefined stands for zeros. Of a number that is all zeros, the real part stays: it must still
/// turn an infinite factor into NaN.
std::pair<Expr, Expr> nonzeroParts(Expr z) {
  if (isAll(imag(z), 0)) return {real(z), {}};
  return {isAll(real(z), 0) ? Expr() : real(z), imag(z)};
}

Expr multiplied(Expr a, Expr b, const std::function<Expr(Expr, Expr)>& product) {
  const auto [ar, ai] = nonzeroParts(a);
  const auto [br, bi] = nonzeroParts(b);
  const auto term = [&](Expr x, Expr y) { return x && y ? product(x, y) : Expr(); };
  const Expr rr = term(ar, br), ii = term(ai, bi), ri = term(ar, bi), ir = term(ai, br);
  const Expr re = ii ? (rr ? rr - ii : -ii) : rr, im = ri ? (ir ? ri + ir : ri) : ir;
  return complex(re ? re : zerosLike(im), im ? im : zerosLike(re));
}

/// About |z|, finite and not zero. The parts over it can be squared without overflow or underflow.
Expr roughSize(Expr z) {
  const Expr plain = stopGradient(z);
  return clamp(abs(real(plain)) + abs(imag(plain)), tinyOf(z.dtype()), largestOf(z.dtype()));
}

}  // namespace

const Primitive prim::complex = {
    .name = "complex",
    .elementwise = true,
    .infer = [](const Node& n) -> Types {
      return {{complexOf(n[0].dtype()), broadcastOperands(n.inputs)}};
    },
    .gradient = [](const Node&, size_t i, Expr g) { return i == 0 ? oge::real(g) : oge::imag(g); },
};

const Primitive prim::real = {
    .name = "real",
    .elementwise = true,
    .infer = inferPart,
    .fold = foldPart<0>,
    .gradient = [](const Node& n, size_t, Expr g) { return cast(g, n[0].dtype()); },
    .takesComplex = true,
};

const Primitive prim::imag = {
    .name = "imag",
    .elementwise = true,
    .infer = inferPart,
    .fold = foldPart<1>,
    .gradient = [](const Node&, size_t, Expr g) { return timesI(g); },
    .takesComplex = true,
};

const Primitive prim::conj = {
    .name = "conj",
    .elementwise = true,
    .infer = inferSame,
    .fold = [](const Node& n) { return n[0].is(conj) ? n[0].node().inputs : Exprs{}; },
    .gradient = [](const Node&, size_t, Expr g) { return oge::conj(g); },
    .takesComplex = true,
};

const Primitive prim::as_pairs = {
    .name = "as_pairs",
    .infer = [](const Node& n) -> Types {
      Types types = inferPart(n);
      types[0].shape.emplace_back(2);
      return types;
    },
    .fold = [](const Node& n) -> Exprs {
      if (n[0].is(complex) || n[0].is(conj)) return {stack({oge::real(n[0]), oge::imag(n[0])}, -1)};
      return n[0].is(from_pairs) ? n[0].node().inputs : Exprs{};
    },
    .gradient = [](const Node&, size_t, Expr g) { return fromPairs(g); },
    .batch = batchLastAxis,
    .takesComplex = true,
};

const Primitive prim::from_pairs = {
    .name = "from_pairs",
    .infer = [](const Node& n) -> Types {
      return {{complexOf(n[0].dtype()), Shape(n[0].shape().begin(), n[0].shape().end() - 1)}};
    },
    .gradient = [](const Node&, size_t, Expr g) { return asPairs(g); },
    .batch = batchLastAxis,
    // view_as_complex would refuse some strides.
    .aten =
        [](const Node& n, AtenEmitter& out) {
          const auto part = [&](int64_t i) {
            return out.call("aten::select.int", {n[0], int64_t{-1}, i})[0];
          };
          return out.call("aten::complex", {part(0), part(1)});
        },
};

Expr complex(Expr real, Expr imag) {
  const DType dtype = resultType({real, imag});
  requireParts(dtype);
  return emit(prim::complex, {cast(real, dtype), cast(imag, dtype)})
      .asWeak(real.weak() && imag.weak());
}

Expr real(Expr z) { return isComplex(z.dtype()) ? emit(prim::real, {z}).asWeak(z.weak()) : z; }
Expr imag(Expr z) {
  return (isComplex(z.dtype()) ? emit(prim::imag, {z}) : zerosLike(z)).asWeak(z.weak());
}
Expr conj(Expr z) { return isComplex(z.dtype()) ? emit(prim::conj, {z}).asWeak(z.weak()) : z; }
Expr timesI(Expr z) { return complex(isAll(imag(z), 0) ? imag(z) : -imag(z), real(z)); }
Expr adjoint(Expr a) { return conj(transpose(a)); }

Expr squaredMagnitude(Expr z) {
  return isComplex(z.dtype()) ? square(real(z)) + square(imag(z)) : square(z);
}

Expr asPairs(Expr z) { return emit(prim::as_pairs, {z}); }

Expr fromPairs(Expr pairs) {
  requireParts(pairs.dtype());
  return emit(prim::from_pairs, {reshape(pairs, withSize(pairs.shape(), -1, 2))});
}

Expr shownBy(Expr leaf) { return holdsPairs(leaf) ? fromPairs(leaf) : leaf; }

Expr onParts(Expr z, const std::function<Expr(Expr)>& function) {
  const Expr first = function(real(z));
  if (!isComplex(z.dtype())) return first;
  return complex(first, isAll(imag(z), 0) ? zerosLike(first) : function(imag(z)));
}

Exprs complexProduct(const Node& node) {
  return {multiplied(node[0], node[1], [](Expr a, Expr b) { return a * b; })};
}

Exprs complexBilinear(const Node& node) {
  Exprs inputs = node.inputs;
  const Expr bias = inputs.size() > 2 && isComplex(inputs[2].dtype()) ? inputs[2] : Expr();
  if (bias) inputs.pop_back();
  const Expr y = multiplied(node[0], node[1], [&](Expr a, Expr b) {
    inputs[0] = a;
    inputs[1] = b;
    return emitLike(node, inputs).front();
  });
  return {bias ? y + alongAxis(bias, 1, y.rank()) : y};
}

Exprs complexQuotient(const Node& node) {
  const Expr a = node[0], b = node[1];
  const auto over = [](Expr z, Expr x) { return onParts(z, [&](Expr part) { return part / x; }); };
  if (isAll(imag(b), 0)) return {over(a, real(b))};
  // PyTorch divides each part by a zero.
  const Expr size = roughSize(b), unit = over(b, size), squared = squaredMagnitude(unit);
  const Expr turn = complex(real(unit) + cast(eq(squared, 0), size.dtype()), -imag(unit));
  return {over(a * turn, size * squared)};
}

Exprs complexMagnitude(const Node& node) {
  const Expr z = stopGradient(node[0]), size = roughSize(z);
  const Expr value = size * sqrt(square(real(z) / size) + square(imag(z) / size));
  return {withGradient(value, {node[0]},
                       [](const Exprs& in, Expr, Expr g) { return Exprs{sign(in[0]) * g}; })};
}

Exprs complexDirection(const Node& node) {
  // At zero, the value and every derivative are zero.
  const Expr size = abs(node[0]);
  const Expr divisor = size + cast(eq(size, 0), size.dtype()) * largestOf(size.dtype());
  return {onParts(node[0], [&](Expr part) { return part / divisor; })};
}

}  // namespace oge
