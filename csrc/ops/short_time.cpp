// stft and istft.
#include "ops/families.h"
#include "ops/formulas.h"
#include "ops/fourier.h"
#include "ops/positions.h"

namespace oge {
namespace {

using namespace formulas;

/// Frames of `size` samples, each `hop` after the last.
struct Framing {
  int64_t size, hop;

  explicit Framing(const Call& c)
      : size(c.integer("n_fft")), hop(c.integer("hop_length", size / 4)) {}

  /// A frame is this many stretches of `hop` samples. A few are copied much faster than gathered.
  int64_t stretches() const { return (size + hop - 1) / hop; }
  bool byStretches() const { return stretches() <= 32; }
  Expr positions(Expr count) const { return unsqueeze(iota(count) * hop, 1) + iota(size); }
  Expr span(Expr count) const { return (count - 1) * hop + size; }

  /// [..., frames, size]
  Expr frames(Expr x) const {
    const Expr enough =
        checked(x.size(-1), x.size(-1) >= size, "a signal is shorter than one frame");
    const Expr count = divideSizes(x.size(-1) - size, hop) + 1, rows = count + (stretches() - 1);
    x = slice(x, -1, enough - x.size(-1), span(count));
    if (!byStretches()) return gather(x, -1, positions(count));
    const Expr grid = unflatten(pad(x, -1, 0, stretches() * hop - size), -1, {rows, hop});
    Exprs parts;
    for (int64_t i = 0; i < stretches(); ++i) {
      parts.push_back(slice(slice(grid, -2, i, count), -1, 0, std::min(hop, size - i * hop)));
    }
    return concat(parts, -1);
  }

  /// Its adjoint.
  Expr overlapped(Expr frames) const {
    const Expr count = frames.size(-2);
    if (!byStretches()) return scatterAdd(frames, -1, positions(count), span(count));
    Expr total;
    for (int64_t i = 0; i < stretches(); ++i) {
      const int64_t width = std::min(hop, size - i * hop);
      const Expr part = pad(pad(slice(frames, -1, i * hop, width), -1, 0, hop - width), -2, i,
                            stretches() - 1 - i);
      total = total ? total + part : part;
    }
    return slice(flatten(total, -2, -1), -1, 0, span(count));
  }

  /// The call's window, in the middle of a frame.
  Expr window(const Call& c, DType dtype) const {
    const int64_t width = c.integer("win_length", size), margin = (size - width) / 2;
    const Expr given = c.has("window") ? c["window"] : full({width}, 1, partOf(dtype));
    return pad(reshape(given, {width}), 0, margin, size - width - margin);
  }
};

Expr shortTimeTransform(const Call& c) {
  if (c.flag("center")) refuse("its own padding is not supported", "Call torch.stft.");
  const Framing framing(c);
  Expr x = c["self"];
  if (c.flag("align_to_window")) {
    const int64_t margin = (framing.size - c.integer("win_length", framing.size)) / 2;
    x = pad(x, -1, margin, margin);
  }
  const Expr frames = framing.frames(x) * framing.window(c, x.dtype());
  const bool isReal = !isComplex(frames.dtype());
  const auto transform =
      c.integer("onesided", isReal ? 1 : 0) != 0 ? fourier::toHalf : fourier::whole;
  Expr y = transpose(transform(frames, -1, framing.size, Direction::Forward));
  if (c.flag("normalized")) y = y / sqrt(Expr(framing.size));
  return c.integer("return_complex", isReal ? 0 : 1) != 0 ? y : asPairs(y);
}

Expr inverseShortTimeTransform(const Call& c) {
  constexpr double kLeastCover = 1e-11;
  const Framing framing(c);
  const Expr spectra = transpose(c["self"]), n = framing.size, count = spectra.size(-2);
  const Expr window = framing.window(c, spectra.dtype());
  const auto transform = c.flag("return_complex") ? fourier::whole : fourier::fromHalf;
  const Expr frames = transform(spectra, -1, n, Direction::Inverse) *
                      (window / (c.flag("normalized") ? sqrt(n) : n));

  const Expr start = c.flag("center") ? framing.size / 2 : 0,
             available = framing.span(count) - start;
  const Expr length = c.has("length") ? asSize(c["length"]) : available - start;
  const auto kept = [&](Expr all) {
    return slice(framing.overlapped(all), -1, start, smallerSize(length, available));
  };
  const Expr cover = kept(expand(square(window), {count, n}));
  const Expr y =
      kept(frames) / checked(cover, all(abs(cover) >= kLeastCover, {0}), "the windows leave a gap");
  return reshape(pad(y, -1, 0, length - y.size(-1)), withSize(y.shape(), -1, length));
}

}  // namespace

void addShortTimeTransforms(OpTable& ops) {
  ops.add("stft", shortTimeTransform);
  ops.add("istft", inverseShortTimeTransform);
  ops.allowComplex({"stft", "istft"});
}

}  // namespace oge
