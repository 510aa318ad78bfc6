// Fourier transforms. Only the one that has a real result can be exported.
#include <numbers>

#include "ops/families.h"
#include "ops/formulas.h"

namespace oge {
namespace {

constexpr const char* kNoComplex = "ONNX has no arithmetic on complex numbers";

/// [..., frequency, frame, 2], as a product of the frames with the Fourier basis.
Expr shortTimeTransform(const Call& c) {
  if (c.flag("return_complex")) refuse(kNoComplex, "Pass return_complex=False.");
  if (c.flag("center") || c.flag("align_to_window")) {
    refuse("its own padding and align_to_window are not supported", "Pad the signal first.");
  }
  const Expr x = c["self"];
  const int64_t size = c.integer("n_fft"), hop = c.integer("hop_length", size / 4);
  const int64_t width = c.integer("win_length", size), margin = (size - width) / 2;
  const Expr window = c.has("window") ? c["window"] : full({width}, 1, x.dtype());
  const Expr starts = iota(divideSizes(x.size(-1) - size, hop) + 1) * hop;
  const Expr offsets = iota(width) + margin;
  const Expr frames = gather(x, -1, unsqueeze(starts, 1) + offsets) * window;

  // Whole turns are removed first, which keeps the angles exact.
  const Expr frequencies = iota(c.integer("onesided", 1) != 0 ? size / 2 + 1 : size);
  const Expr steps = remainder(unsqueeze(offsets, 1) * frequencies, size);
  const Expr angles = cast(steps, x.dtype()) * (2 * std::numbers::pi / static_cast<double>(size));
  const Expr basis = flatten(stack({cos(angles), -sin(angles)}, -1), 1, 2);
  const Expr spectra = unflatten(matmul(frames, basis), -1, {frequencies.size(0), 2});
  return transpose(c.flag("normalized") ? spectra / sqrt(Expr(size)) : spectra, -3, -2);
}

}  // namespace

void addFourierTransforms(OpTable& ops) {
  ops.add("stft", shortTimeTransform);
  ops.refuseAll(
      {"fft_fft",  "fft_fft2",  "fft_fftn",  "fft_ifft",        "fft_ifft2",    "fft_ifftn",
       "fft_rfft", "fft_rfft2", "fft_rfftn", "fft_irfft",       "fft_irfft2",   "fft_irfftn",
       "fft_hfft", "fft_hfft2", "fft_hfftn", "fft_ihfft",       "fft_ihfft2",   "fft_ihfftn",
       "istft",    "complex",   "polar",     "view_as_complex", "view_as_real", "imag"},
      kNoComplex);
}

}  // namespace oge
