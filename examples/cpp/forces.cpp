// Exports a torch::nn module whose forces are the gradient of its energy, with no Python.
#include <onnx_grad_ext/onnx_grad_ext.h>
#include <onnx_grad_ext/writer.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

struct ForceFieldImpl : torch::nn::Module {
  std::tuple<torch::Tensor, torch::Tensor> forward(const torch::Tensor& positions) {
    const auto x = positions.detach().requires_grad_();
    const auto squared = (x.unsqueeze(0) - x.unsqueeze(1)).square().sum(-1, true);
    const auto energy = readout(hidden(torch::exp(-squared)).tanh()).sum();
    return {energy, -torch::autograd::grad({energy}, {x})[0]};
  }

  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(1, 32));
  torch::nn::Linear readout = register_module("readout", torch::nn::Linear(32, 1));
};
TORCH_MODULE(ForceField);

int main(int argc, char** argv) try {
  torch::manual_seed(0);
  ForceField model;
  const onnx_grad_ext::Inputs inputs = {{"positions", torch::randn({5, 3}), {{0, "atoms"}}}};

  const char* path = argc > 1 ? argv[1] : "forces.onnx";
  const onnx_grad_ext::Options options = {.outputNames = {"energy", "forces"}};
  onnx_grad_ext::save(onnx_grad_ext::lower(model, inputs, options), path);
  std::cout << "wrote " << path << '\n';

  // The same graph as TorchScript, which needs no autograd, at another number of atoms.
  torch::jit::Module traced = onnx_grad_ext::trace(model, inputs);
  const auto positions = torch::randn({12, 3});
  const auto expected = std::get<1>(model(positions));
  const c10::InferenceMode inference;
  const auto forces = traced.forward({positions}).toTupleRef().elements()[1].toTensor();
  const auto distance = (forces - expected).abs().max().item<double>();
  std::cout << "distance from autograd's forces: " << distance << '\n';
  return distance < 1e-5 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
