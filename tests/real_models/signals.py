"""Jobs on images, sounds and light."""

import torch
from job import BATCH, IMAGES, Job, job, with_slope


@job("deepinv")
def deblurring():
    """The gradient of a deblurring objective with total variation"""
    import deepinv

    blur = deepinv.physics.Blur(
        deepinv.physics.blur.gaussian_blur(sigma=(1.0, 1.0)), padding="reflect"
    )

    def objective(self, x, y):
        return self.fidelity(x, y, self.blur) + 0.1 * self.prior(x)

    model = with_slope(
        objective, blur=blur, fidelity=deepinv.optim.L2(), prior=deepinv.optim.TVPrior()
    )
    inputs = [tuple(torch.rand(2, n, 3, h, w)) for n, h, w in ((2, 16, 16), (3, 20, 13))]
    return Job(model, inputs, [IMAGES] * 2)


@job("ptwt")
def wavelet_sparsity():
    """The gradient of a signal's sparsity in Daubechies wavelets"""
    import ptwt

    def sparsity(self, x):
        return sum(c.abs().sum(-1) for c in ptwt.wavedec(x, "db2", mode="reflect", level=3))

    return Job(
        with_slope(sparsity),
        [(torch.randn(2, 64),), (torch.randn(3, 101),)],
        [{0: "batch", 1: "samples"}],
    )


@job("piq")
def perceptual_slope():
    """The gradient of the HaarPSI and GMSD image losses"""
    import piq

    model = with_slope(
        lambda self, x, y: self.a(x, y) + self.b(x, y), a=piq.HaarPSILoss(), b=piq.GMSDLoss()
    )
    inputs = [tuple(torch.rand(2, n, 3, h, w)) for n, h, w in ((2, 32, 32), (3, 41, 36))]
    return Job(model, inputs, [IMAGES] * 2)


@job("torchoptics")
def hologram_slope():
    """The gradient of a propagated intensity for a phase mask"""
    import torchoptics
    from torchoptics import Field, System
    from torchoptics.elements import Lens, PhaseModulator
    from torchoptics.profiles import gaussian

    torchoptics.set_default_spacing(10e-6)
    torchoptics.set_default_wavelength(700e-9)

    def loss(self, phase):
        field = Field(gaussian(32, 100e-6))
        system = System(PhaseModulator(phase, z=0), Lens(32, 0.02, z=0.002))
        return (system.measure_at_z(field, 0.004).intensity() * self.target).sum()

    model = with_slope(loss, target=torch.rand(32, 32).double())
    return Job(model, [(torch.rand(32, 32).double(),) for _ in range(2)], [{}])


@job("nnAudio")
def constant_q():
    """The gradient of a loss on a mel spectrogram and a constant-Q transform"""
    from nnAudio import features

    mel = features.MelSpectrogram(sr=8000, n_fft=256, n_mels=20, hop_length=128, verbose=False)
    cqt = features.CQT1992v2(sr=8000, fmin=220, n_bins=24, hop_length=128, verbose=False)
    model = with_slope(
        lambda self, x: self.mel(x).log1p().mean((1, 2)) + self.cqt(x).mean((1, 2)),
        mel=mel,
        cqt=cqt,
    )
    return Job(
        model, [(torch.randn(2, 2000),), (torch.randn(3, 3111),)], [{0: "batch", 1: "samples"}]
    )


@job("kymatio")
def scattering():
    """The gradient of a distance between scattering transforms"""
    from kymatio.scattering1d.frontend.torch_frontend import ScatteringTorch1D

    model = with_slope(
        lambda self, x, y: (self.transform(x) - self.transform(y)).flatten(1).norm(dim=1),
        transform=ScatteringTorch1D(3, 256, 2),
    )
    return Job(model, [tuple(torch.randn(2, n, 256)) for n in (2, 3)], [BATCH] * 2)
