"""Naming devices, and running out of their memory."""

import pytest
import torch

from lingprobe_kernels.devices import indexed
from lingprobe_kernels.memory import in_parts_that_fit


@pytest.mark.every_card
def test_a_bare_device_name_equals_that_of_its_tensors():
    assert indexed("cuda") == torch.ones(1, device="cuda").device
    assert indexed("cpu:0") == torch.ones(1, device="cpu").device


def test_parts_shrink_until_they_fit():
    too_much = 2 * torch.cuda.mem_get_info()[1]

    def work(most, part):
        torch.empty(too_much * (part.stop - part.start > most), dtype=torch.uint8, device="cuda")
        return list(range(10))[part]

    assert list(in_parts_that_fit(10, 100, lambda part: work(3, part))) == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    with pytest.raises(torch.OutOfMemoryError):
        list(in_parts_that_fit(10, 4, lambda part: work(0, part)))
