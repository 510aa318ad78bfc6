// The fused optimisers. Each returns the new value of every tensor in the lists that it may write.
#include "ops/families.h"
#include "ops/formulas.h"

namespace oge {
namespace {

void refuseLossScaling(const Call& c) {
  if (c.has("grad_scale") || c.has("found_inf")) {
    refuse("a fused optimiser cannot be used with a GradScaler", "Pass fused=False.");
  }
}

Exprs joined(std::initializer_list<Exprs> lists) {
  Exprs all;
  for (const Exprs& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

Expr withDecay(Expr g, Expr parameter, const Call& c) {
  return c.number("weight_decay") == 0 ? g : g + c["weight_decay"] * parameter;
}

Expr learningRate(const Call& c) { return reshape(c["lr"], {}).asWeak(); }

Rule adam(bool decoupledDecay) {
  return [decoupledDecay](const Call& c) {
    refuseLossScaling(c);
    const Exprs gradients = c.list("grads"), steps = c.list("state_steps");
    Exprs parameters = c.list("self"), means = c.list("exp_avgs");
    Exprs squares = c.list("exp_avg_sqs"), peaks = c.list("max_exp_avg_sqs");
    const Expr rate = learningRate(c), beta1 = c["beta1"], beta2 = c["beta2"];
    for (size_t i = 0; i < parameters.size(); ++i) {
      Expr& parameter = parameters[i];
      Expr g = c.flag("maximize") ? -gradients[i] : gradients[i];
      if (decoupledDecay) {
        parameter = parameter * (1 - rate * c["weight_decay"]);
      } else {
        g = withDecay(g, parameter, c);
      }
      means[i] = means[i] + (1 - beta1) * (g - means[i]);
      squares[i] = beta2 * squares[i] + (1 - beta2) * square(g);
      if (c.flag("amsgrad")) peaks[i] = maximum(peaks[i], squares[i]);
      const Expr step = cast(steps[i], DType::Double).asWeak();
      const Expr spread = sqrt(c.flag("amsgrad") ? peaks[i] : squares[i]);
      const Expr denominator = spread / sqrt(1 - pow(beta2, step)) + c["eps"];
      parameter = parameter - rate / (1 - pow(beta1, step)) * means[i] / denominator;
    }
    return joined({parameters, gradients, means, squares, peaks});
  };
}

Exprs stochasticGradientDescent(const Call& c) {
  refuseLossScaling(c);
  const Exprs gradients = c.list("grads");
  Exprs parameters = c.list("self"), velocities = c.list("momentum_buffer_list");
  for (size_t i = 0; i < parameters.size(); ++i) {
    Expr g = withDecay(c.flag("maximize") ? -gradients[i] : gradients[i], parameters[i], c);
    if (!velocities.empty()) {
      velocities[i] =
          c.flag("is_first_step") ? g : c["momentum"] * velocities[i] + (1 - c["dampening"]) * g;
      g = c.flag("nesterov") ? g + c["momentum"] * velocities[i] : velocities[i];
    }
    parameters[i] = parameters[i] - learningRate(c) * g;
  }
  return joined({parameters, gradients, velocities});
}

}  // namespace

void addOptimisers(OpTable& ops) {
  ops.add("_fused_adam_", adam(/*decoupledDecay=*/false));
  ops.add("_fused_adamw_", adam(/*decoupledDecay=*/true));
  ops.add("_fused_sgd_", stochasticGradientDescent);
}

}  // namespace oge
