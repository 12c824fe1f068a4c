import math

import pytest
import torch
from torch.testing import assert_close

from triton_deform.models import SinePositionEmbedding


@pytest.mark.parametrize(
    ("options", "y", "x"),
    [({}, 2, 3), ({"normalize": True}, 2 * math.pi, 1.5 * math.pi), ({"normalize": True, "scale": 2.0}, 2, 1.5)],
)
def test_positions_count_from_one_over_the_image_with_y_first(options, y, x):
    mask = torch.ones(1, 3, 5, dtype=torch.bool)
    mask[:, :2, :4] = False
    embedding = SinePositionEmbedding(4, temperature=100, **options)(mask)
    assert embedding.shape == (1, 8, 3, 5)
    assert embedding.isfinite().all()
    expected = [wave(position / period) for position in (y, x) for period in (1, 10) for wave in (math.sin, math.cos)]
    assert_close(embedding[0, :, 1, 2], torch.tensor(expected))


def test_bad_arguments_are_refused():
    with pytest.raises(ValueError, match="needs normalize=True"):
        SinePositionEmbedding(4, scale=1.0)
    with pytest.raises(TypeError, match=r"mask must have dtype torch\.bool"):
        SinePositionEmbedding(4)(torch.ones(1, 3, 5))
