// Where releases of PyTorch disagree on a gradient.
#pragma once

namespace oge {

/// The defaults are the newest release's. frontends/eager/conventions.h asks the one that is
/// running.
struct Conventions {
  /// Whether clamp passes the whole gradient at a bound. If not, it passes none at a bound that is
  /// a number, and shares it with one that is a tensor.
  bool clampPassesAtBounds = false;
  /// Whether fmax and fmin give the whole gradient of a tie to the first operand, or share it.
  bool firstWinsTies = false;
};

inline Conventions& conventions() {
  static Conventions current;
  return current;
}

}  // namespace oge
