"""For each page, the code that its examples take for granted, and a check of their results.

`...` stands for the page's Python blocks. The README and the tutorials must need nothing before it.
"""

IMPORTS = """
import json, numpy as np, onnx, onnxruntime, torch, onnx_grad_ext
from helpers import Fn, check, leaf
"""

CONTEXTS = {
    "README.md": """
...
onnx_grad_ext.verify(Forces(), "forces.onnx", (torch.rand(8, 3),))
""",
    "docs/tutorials/forces.md": """
...
distances = torch.pdist(torch.from_numpy(relaxed))
assert len(distances) == 6 and distances.std() < 1e-2
""",
    "docs/tutorials/saliency.md": """
...
assert saliency.shape == (1, *photo.shape[:2]) and saliency.max() > 0
""",
    "docs/tutorials/training.md": """
...
assert (predicted == (np.hypot(*points.T) < 1)).mean() > 0.9
resumed = call(predict, dict(np.load("state.npz")), points=points)["labels"]
assert (resumed == predicted).all()
""",
    "docs/tutorials/jacobians.md": """
...
assert np.abs(x).max() < 0.05
""",
    "docs/running.md": IMPORTS
    + """
from pages import blocks

exec(blocks("docs/tutorials/training.md", "python")[-1].partition("\\n\\ntrain_step")[0])


def step(self, x):
    self.optimizer.zero_grad()
    (loss := self.net(x).square().mean()).backward()
    self.optimizer.step()
    return loss.detach()


net = torch.nn.Linear(3, 2)
model = Fn(step, net=net, optimizer=torch.optim.Adam(net.parameters(), 0.1))
torch.onnx.export(model, (torch.ones(4, 3),), "step.onnx", input_names=["x"], output_names=["loss"])
session, checkpoint = onnxruntime.InferenceSession("step.onnx"), {"net.bias": torch.ones(2)}
batches = list(torch.randn(3, 4, 3).numpy())
...
for batch in batches:
    model(torch.from_numpy(batch))
np.testing.assert_allclose(state["net.weight"].numpy(), net.weight.detach(), atol=1e-5)
""",
    "docs/training.md": IMPORTS
    + """
...
assert gradients["weight"].shape == (2, 3) and loss > 0
""",
    "docs/sequences.md": IMPORTS
    + """
...
feeds = {"x": np.ones((2, 4, 8), "float32"), "lengths": np.array([1, 3])}
assert onnxruntime.InferenceSession("encoder.onnx").run(None, feeds)[0].shape == (2, 3, 32)
""",
    "docs/numpy.md": IMPORTS
    + """
...
check(Fn(normalise), [(torch.randn(2, 9),), (torch.randn(3, 9),)], {0: {0: "n"}})
""",
    "docs/sparse.md": IMPORTS
    + """
...
check(Fn(slopes), [(torch.rand(3), torch.tensor([[0, 1, 3], [2, 0, 1]]), torch.rand(4, 2))])
""",
    "docs/custom-operators.md": IMPORTS
    + """
...
cube.register_autograd(lambda _, grad: (grad, None))  # The registered gradient replaces it.
model = Fn(lambda x: torch.autograd.grad(cube(x := leaf(x), 2.0).sum(), x))
(slope,) = torch.onnx.export(model, (torch.rand(3),))(torch.ones(3))
assert slope.tolist() == [6, 6, 6]
""",
    "docs/torchscript.md": IMPORTS
    + """
...
from helpers import jit_load

torch.testing.assert_close(jit_load("model.pt")(torch.zeros(2, 3)), torch.ones(2, 3))
""",
    "docs/runtimes.md": IMPORTS
    + """
import pytest

openvino = pytest.importorskip("openvino")
model, args = Fn(lambda x: torch.autograd.grad((x := leaf(x)).sin().sum(), x)), (torch.zeros(3),)
...
np.testing.assert_allclose(compiled([args[0].numpy()])[0], 1, atol=1e-5)
""",
    "docs/control-flow.md": IMPORTS
    + """
...
sets = [(torch.randn(4) * 9, torch.tensor(n)) for n in (2, 0, 5)]
check(Fn(forward, energy=torch.square), sets)
""",
    "docs/adding-an-operator.md": IMPORTS + "...",
}
