import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from omni_parity.compare.measures.metrics import psnr, ssim
from omni_parity.ops.sketch import sketch, sketch_distance


def test_metrics_equal_scikit_images():
    random = np.random.default_rng(0)
    first = random.integers(0, 200, (20, 31, 3), dtype=np.uint8)
    second = first + random.integers(0, 50, first.shape, dtype=np.uint8)
    assert psnr(first, second) == pytest.approx(peak_signal_noise_ratio(first, second))
    assert ssim(first, second) == pytest.approx(structural_similarity(first, second, channel_axis=2))


def test_a_sketch_sees_a_permutation_and_not_a_layout_or_a_kind_of_mask():
    def distance(first, second):
        return sketch_distance(sketch([first]), sketch([second]))

    x = torch.randn(4, 8, 16, 16, generator=torch.Generator().manual_seed(0))
    assert distance(x, x.flip(-1)) > 0.7
    assert distance(x, x * 1.001) == pytest.approx(1e-3, rel=0.5)
    assert distance(x, x.contiguous(memory_format=torch.channels_last)) == 0
    assert distance(x.masked_fill(x > 1, -torch.inf), x.masked_fill(x > 1, torch.finfo(x.dtype).min)) == 0
