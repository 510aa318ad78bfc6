import pytest
import torch
from named_sizes import check_row, complexes, doubles
from torch import fft

from helpers import check_gradients, check_values, operator_types, run, session

CUBE = ("n", "h", "w")
OF_COMPLEX = (fft.fft, fft.ifft, fft.irfft, fft.hfft)
OF_REAL = (fft.fft, fft.ifft, fft.rfft, fft.ihfft)
ROWS = {
    "fft_fft fft_ifft fft_irfft fft_hfft": (lambda z: [f(z) for f in OF_COMPLEX], complexes),
    "fft_rfft fft_ihfft": (lambda x: [f(x, dim=1, norm="forward") for f in OF_REAL], doubles),
    "cut": (lambda z: [f(z, 5, norm="ortho") for f in OF_COMPLEX], complexes),
    "padded": (lambda x: (fft.rfft(x, 11), fft.ifft(x, 2 * x.shape[2] + 1)), doubles),
    "fft_fft2 fft_ifftn": (lambda z: (fft.fft2(z), fft.ifftn(z, s=(4, -1))), complexes),
    "fft_ifft2 fft_fftn": (lambda x: (fft.ifft2(x, dim=(2, 0)), fft.fftn(x, s=(3,))), doubles),
    "fft_rfft2 fft_ihfftn": (lambda x: (fft.rfft2(x), fft.ihfftn(x, dim=(2, 1))), doubles),
    "fft_rfftn fft_ihfft2": (lambda x: (fft.rfftn(x, (2, 3, 4)), fft.ihfft2(x, (4, 7))), doubles),
    "fft_irfft2 fft_hfftn": (
        lambda z: (fft.irfft2(z), fft.hfftn(z, (3, 9), norm="ortho")),
        complexes,
    ),
    "fft_irfftn fft_hfft2": (lambda z: (fft.irfftn(z, (2, 3, 5)), fft.hfft2(z, (4, 6))), complexes),
    "fft_fftfreq fft_rfftfreq": (
        lambda x: (
            x * fft.fftfreq(x.shape[2], 0.3, dtype=x.dtype),
            fft.rfftfreq(x.shape[1]).double() > 0.3,
        ),
        doubles,
    ),
}


@pytest.mark.parametrize("name", ROWS)
def test_row(name):
    function, make = ROWS[name]
    check_row(function, CUBE, make=make, tolerance=1e-12, order=2 if name == "cut" else 1)


#: Powers, a square, primes, and a multiple of a large prime.
LENGTHS = (96, 1, 2, 127, 131, 1024, 1021, 2 * 1031, 10_007, 44_100)


def both_ways(x):
    return (spectrum := fft.rfft(x)), fft.irfft(spectrum * 1j, x.shape[1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-13), (torch.float32, 3e-6)])
def test_every_kind_of_length(dtype, tolerance):
    inputs = [(torch.randn(2, n, dtype=dtype),) for n in LENGTHS]
    check_values(both_ways, inputs, {0: {1: "n"}}, tolerance=tolerance)
    for each in inputs[5:]:
        assert "If" not in operator_types(check_values(both_ways, [each], tolerance=tolerance))


def test_a_million_samples():
    inputs = [(torch.randn(1, n),) for n in (8, 1_000_000, 1_000_003)]
    check_values(fft.rfft, inputs, {0: {1: "n"}}, tolerance=1e-5)


def test_no_points_fail_at_run_time():
    runtime = session(check_values(fft.fft, [(torch.randn(4),)], {0: {0: "n"}}))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(runtime, (torch.randn(0),))


@pytest.mark.parametrize("dynamic", [None, {0: {1: "n"}}])
def test_the_phases_of_the_first_and_the_last_frequency(dynamic):
    """They are 0 or pi, and never -pi."""
    x = torch.randn(16, 1024, dtype=torch.float64)
    check_values(lambda x: fft.rfft(x).angle(), [(x,)], dynamic, tolerance=1e-9)


SHORT_TIME = [
    {"n_fft": 16},
    {"n_fft": 15, "hop_length": 4, "win_length": 10, "normalized": True},
    {"n_fft": 16, "hop_length": 5, "center": False, "onesided": False},
    {"n_fft": 40, "hop_length": 1},
]


@pytest.mark.parametrize("options", SHORT_TIME)
@pytest.mark.parametrize("make", [doubles, complexes])
def test_stft_and_istft(options, make):
    def there_and_back(x, window):
        window = 1 + window.real.sin() / 2
        y = torch.stft(x, window=window, return_complex=True, **options)
        more = {"window": window, "return_complex": x.is_complex(), **options}
        return y, torch.istft(y.sin(), **more), torch.istft(y * 1j, length=x.shape[1] - 9, **more)

    window = make(options.get("win_length", options["n_fft"]))
    inputs = [(make(sizes) / 8, window) for sizes in ((2, 64), (1, 51))]
    check_gradients(there_and_back, inputs, {0: {0: "n", 1: "samples"}}, 1, tolerance=1e-11)
