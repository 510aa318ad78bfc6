// torch.fft.
#include "ops/fourier.h"

#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/positions.h"

namespace oge {
namespace fourier {
namespace {

Expr cut(Expr x, int64_t axis, Expr most) {
  return slice(x, axis, 0, smallerSize(x.size(axis), most));
}

/// 1 for the frequencies that are their own mirror images, and otherwise 0.
Expr unpaired(Expr spectrum, int64_t axis, Expr n) {
  const Expr k = iota(spectrum.size(axis));
  return alongAxis(cast(eq(k, 0) | eq(2 * k, n), partOf(spectrum.dtype())), axis, spectrum.rank());
}

/// For real x. Its unpaired frequencies get an imaginary part of exactly +0, as angle() needs.
Expr ofReal(Expr x, int64_t axis, Expr n, Expr count, Direction direction) {
  const Expr y = dft(cut(x, axis, n), axis, n, count, direction), im = imag(y);
  return withGradient(complex(real(y), im - im * unpaired(y, axis, n)), {y},
                      [](const Exprs&, Expr, Expr g) { return Exprs{g}; });
}

}  // namespace

Expr whole(Expr x, int64_t axis, Expr n, Direction direction) {
  if (isComplex(x.dtype())) return dft(cut(x, axis, n), axis, n, n, direction);
  const Expr y = ofReal(x, axis, n, n, Direction::Forward);
  return direction == Direction::Forward ? y : conj(y);
}

Expr toHalf(Expr x, int64_t axis, Expr n, Direction direction) {
  const Expr y = ofReal(x, axis, n, divideSizes(n, 2) + 1, Direction::Forward);
  return direction == Direction::Forward ? y : conj(y);
}

Expr fromHalf(Expr x, int64_t axis, Expr n, Direction direction) {
  x = cut(x, axis, divideSizes(n, 2) + 1);
  return real(dft(x * (2 - unpaired(x, axis, n)), axis, n, n, direction));
}

}  // namespace fourier

namespace {

using namespace formulas;

enum class Kind : uint8_t { Whole, ToHalf, FromHalf };

/// The axes of a transform, and its number of points along each.
std::pair<Ints, Shape> extentOf(const Call& c, Kind kind) {
  const Expr x = c["self"];
  Shape points = asSizes(c.list(c.has("n") ? "n" : "s"));
  Ints axes = c.has("dim") ? c.integers("dim") : allAxes(x);
  if (!c.has("dim") && c.has("s")) axes.erase(axes.begin(), axes.end() - std::ssize(points));
  points.resize(axes.size(), Expr(-1));
  for (size_t i = 0; i < axes.size(); ++i) {
    const Expr size = x.size(axes[i]);
    const bool isHalf = kind == Kind::FromHalf && i + 1 == axes.size();
    if (points[i] == -1) points[i] = isHalf ? 2 * (size - 1) : size;
  }
  return {axes, points};
}

Expr transform(const Call& c, Kind kind, Direction direction) {
  if (isReducedFloat(c["self"].dtype())) {
    refuse("complex numbers of half precision are not supported", "Convert to float32 first.");
  }
  auto [axes, points] = extentOf(c, kind);
  Expr x = toFloating(c["self"]);

  const Expr total = numel(points).asWeak();
  const std::string norm = c.text("norm");
  const bool divides = (norm == "forward") == (direction == Direction::Forward);
  const Expr factor = norm == "ortho" ? 1 / sqrt(total) : divides ? 1 / total : Expr(1);
  if (kind == Kind::FromHalf) x = cast(x, complexOf(x.dtype()));
  if (kind == Kind::ToHalf) {
    x = fourier::toHalf(x, axes.back(), points.back(), direction);
  }
  for (size_t i = 0; i + (kind == Kind::Whole ? 0 : 1) < axes.size(); ++i) {
    x = fourier::whole(x, axes[i], points[i], direction);
  }
  if (kind == Kind::FromHalf) x = fourier::fromHalf(x, axes.back(), points.back(), direction);
  return scaled(x, factor);
}

Expr frequencies(const Call& c, bool half) {
  const Expr n = asSize(c["n"]), k = iota(half ? divideSizes(n, 2) + 1 : n);
  const Expr signedK = half ? k : where(2 * k < n, k, k - n);
  return cast(signedK, c.dtype("dtype", Builder::current().defaultFloat)) *
         (1 / (n * c["d"])).asWeak();
}

}  // namespace

void addFourierTransforms(OpTable& ops) {
  const auto add = [&](std::initializer_list<const char*> names, Kind kind, Direction direction) {
    ops.add(names, [=](const Call& c) { return transform(c, kind, direction); });
    ops.allowComplex(names);
  };
  add({"fft_fft", "fft_fft2", "fft_fftn"}, Kind::Whole, Direction::Forward);
  add({"fft_ifft", "fft_ifft2", "fft_ifftn"}, Kind::Whole, Direction::Inverse);
  add({"fft_rfft", "fft_rfft2", "fft_rfftn"}, Kind::ToHalf, Direction::Forward);
  add({"fft_irfft", "fft_irfft2", "fft_irfftn"}, Kind::FromHalf, Direction::Inverse);
  add({"fft_hfft", "fft_hfft2", "fft_hfftn"}, Kind::FromHalf, Direction::Forward);
  add({"fft_ihfft", "fft_ihfft2", "fft_ihfftn"}, Kind::ToHalf, Direction::Inverse);
  ops.add("fft_fftfreq", [](const Call& c) { return frequencies(c, false); });
  ops.add("fft_rfftfreq", [](const Call& c) { return frequencies(c, true); });
  ops.allowComplex({"fft_fftfreq", "fft_rfftfreq"});
}

}  // namespace oge
