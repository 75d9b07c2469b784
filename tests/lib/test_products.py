import pytest
import torch

from quartet.models.products import project


@pytest.mark.parametrize("rows", [1, 13, 64, 77])
@pytest.mark.parametrize("shape", [(40, 24), (2051, 256)])
def test_each_form_of_the_product_is_the_plain_one(device, rows, shape):
    torch.manual_seed(0)
    weight = torch.randn(shape, device=device)
    row_major = torch.randn(rows, shape[1], device=device)
    for x in (row_major, row_major.T.contiguous().T):
        expected = (x.double() @ weight.double().T).float()
        torch.testing.assert_close(project(x, weight), expected, atol=1e-4, rtol=1e-4)
