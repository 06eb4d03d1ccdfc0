import numpy as np
import pytest
import torch

from shaketable.core.fft import compute_rfft, compute_unscaled_irfft
from shaketable.core.torch_internals import DispatchMode, is_intercepted

X = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("length", [63, 60, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_transforms_match_numpy_and_keep_precision(length, dtype):
    signal = X[:, :length].to(dtype)
    np.testing.assert_allclose(spectrum := compute_rfft(signal), np.fft.rfft(signal.double()), atol=1e-4)
    torch.testing.assert_close(compute_unscaled_irfft(spectrum, length) / length, signal)


def test_modes_see_transform_as_torch_operator():
    operators = []

    class Recorder(DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            operators.append(str(func))
            return func(*args, **kwargs or {})

    with Recorder():
        compute_rfft(X[:, :63])
    assert any("fft_r2c" in name for name in operators)
    with torch.overrides.BaseTorchFunctionMode():
        assert is_intercepted()
    assert not is_intercepted()
