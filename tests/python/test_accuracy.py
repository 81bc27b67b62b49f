"""The other tests rely on these two guards, so each must be seen to work."""

import pytest
import torch
from reference.accuracy import assert_accurate, relative_error


@pytest.mark.parametrize("fault", [1.5, torch.nan])
def test_one_wrong_token_fails_a_long_output(fault):
    want = torch.ones(1, 10_001, 2, 8)
    got = want.clone()
    got[0, -1, 1] = fault
    assert not relative_error(got, want) > 5e-3
    with pytest.raises(AssertionError, match=r"\[0, 156, 1\]"):
        assert_accurate(got, want, 5e-3)


def test_outputs_and_workspaces_start_as_nan(device):
    assert torch.empty(64, dtype=torch.bfloat16, device=device).isnan().all()
    assert torch.empty(64, dtype=torch.uint8, device=device).view(torch.float32).isnan().all()
