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


def _sounds(*channels):
    return [(0.3 * torch.randn(n, *channels, length),) for n, length in ((2, 4096), (3, 5000))]


@job("dasp-pytorch")
def dynamic_range_compression():
    """The gradient through a dynamic range compressor"""
    from dasp_pytorch.functional import compressor

    def compressed(self, x):
        settings = (x.new_full((len(x),), each) for each in (-24.0, 4.0, 5.0, 50.0, 6.0, 3.0))
        return compressor(x, 16000, *settings).square()

    return Job(with_slope(compressed), _sounds(2), [{0: "batch", 2: "samples"}])


@job("asteroid-filterbanks")
def spectral_masking():
    """The gradient through a short-time Fourier encoder, a mask and the decoder"""
    from asteroid_filterbanks import make_enc_dec, transforms

    def masked(self, x):
        spectrum = self.encoder(x)
        mask = transforms.mag(spectrum).sigmoid()
        return self.decoder(transforms.apply_mag_mask(spectrum, mask)).square()

    encoder, decoder = make_enc_dec("stft", n_filters=64, kernel_size=64, stride=32)
    model = with_slope(masked, encoder=encoder, decoder=decoder)
    return Job(model, _sounds(1), [{0: "batch", 2: "samples"}])


@job("torch-stoi")
def intelligibility():
    """The gradient of the short-time objective intelligibility"""
    from torch_stoi import NegSTOILoss

    model = with_slope(lambda self, x, clean: self.loss(x, clean), loss=NegSTOILoss(16000))
    clean = torch.randn(2, 9000), torch.randn(3, 12000)
    inputs = [(x + torch.randn_like(x), x) for x in clean]
    return Job(model, inputs, [{0: "batch", 1: "samples"}] * 2)


@job("fast-bss-eval")
def distortion_ratio():
    """The gradient of a signal-to-distortion ratio, with a filter of 16 taps"""
    from fast_bss_eval import sdr_loss

    model = with_slope(lambda self, x, clean: sdr_loss(x, clean, filter_length=16))
    inputs = [(x + 0.1 * torch.randn_like(x), x) for (x,) in _sounds(2)]
    return Job(model, inputs, [{0: "batch", 2: "samples"}] * 2)


@job("segmentation-models-pytorch")
def segmentation():
    """A U-Net's Dice loss, and its gradient for the image"""
    import segmentation_models_pytorch as smp

    net = smp.Unet("resnet18", encoder_weights=None, classes=3)
    loss = smp.losses.DiceLoss("multiclass")
    model = with_slope(lambda self, x, y: self.loss(self.net(x), y), net=net, loss=loss)
    sizes = (2, 32, 32), (1, 64, 96)
    inputs = [(torch.rand(n, 3, h, w), torch.randint(3, (n, h, w))) for n, h, w in sizes]
    return Job(model, inputs, [IMAGES, {0: "batch", 1: "height", 2: "width"}], tolerance=1e-2)


@job("torch-dct")
def cosine_transform():
    """The gradient of an image's sparsity in the discrete cosine transform"""
    from torch_dct import dct_2d

    model = with_slope(lambda self, x: dct_2d(x, norm="ortho").abs())
    return Job(model, [(torch.randn(2, 3, 8, 8),), (torch.randn(1, 3, 11, 6),)], [IMAGES])


@job("sot-loss")
def spectral_transport():
    """The gradient of the optimal transport between two sounds' spectra"""
    from sot import Wasserstein1DLoss

    loss = Wasserstein1DLoss(transform="stft", fft_size=64, hop_length=32, sample_rate=16000)
    model = with_slope(lambda self, x, y: self.loss(x, y), loss=loss)
    inputs = [
        (torch.randn(n, length), torch.randn(n, length)) for n, length in ((2, 256), (3, 400))
    ]
    return Job(model, inputs, [{0: "batch", 1: "samples"}] * 2)


@job("focal-frequency-loss")
def focal_frequencies():
    """The gradient of the focal frequency loss"""
    from focal_frequency_loss import FocalFrequencyLoss

    model = with_slope(lambda self, x, y: self.loss(x, y), loss=FocalFrequencyLoss())
    inputs = [(torch.rand(sizes), torch.rand(sizes)) for sizes in ((2, 3, 8, 8), (1, 3, 12, 10))]
    return Job(model, inputs, [IMAGES] * 2)
