"""Export a whole guided diffusion sampler as one file, with the number of steps as an input.

    python examples/guided_sampler.py [FOLDER]

The denoiser is a small diffusers U-Net with random weights, and the scheduler is diffusers' own.
Each step takes the gradient of a loss that pulls the predicted image towards a colour. Needs
diffusers and onnxruntime.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from diffusers import DDIMScheduler, UNet2DModel

import onnx_grad_ext

TOLERANCE = 1e-3


class Sampler(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.unet = UNet2DModel(
            block_out_channels=(16, 32),
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=8,
        ).requires_grad_(False)
        self.scheduler = DDIMScheduler(beta_end=0.005, clip_sample=False)

    def forward(self, x: torch.Tensor, colour: torch.Tensor, steps: torch.Tensor) -> torch.Tensor:
        self.scheduler.set_timesteps(int(steps))
        for t in self.scheduler.timesteps:
            x = x.detach().requires_grad_()
            noise = self.unet(x, t).sample
            image = self.scheduler.step(noise, t, x).pred_original_sample
            loss = (image.mean((2, 3)) - colour).square().sum()
            x = x.detach() - 0.5 * torch.autograd.grad(loss, x)[0]
            x = self.scheduler.step(noise.detach(), t, x).prev_sample
        return x


def main() -> None:
    torch.manual_seed(0)
    model, colour = Sampler().eval(), torch.tensor([0.8, -0.5, 0.1])
    path = Path(sys.argv[1] if len(sys.argv) > 1 else ".", "sampler.onnx")
    with onnx_grad_ext.options(strict=True):
        torch.onnx.export(
            model,
            (torch.randn(2, 3, 16, 16), colour, torch.tensor(3)),
            path,
            dynamic_shapes=({0: "batch"}, None, None),
        )
    session = onnxruntime.InferenceSession(path)
    for steps, batch in ((1, 1), (8, 3), (25, 2)):
        x = torch.randn(batch, 3, 16, 16)
        feeds = {"x": x.numpy(), "colour": colour.numpy(), "steps": np.array(steps)}
        (got,) = session.run(None, feeds)
        expected = model(x, colour, torch.tensor(steps)).numpy()
        error = np.abs(got - expected).max() / np.abs(expected).max()
        print(f"{steps:2} steps: the file differs from eager PyTorch by {error:.1e}")
        if not error < TOLERANCE:
            sys.exit(1)


if __name__ == "__main__":
    main()
