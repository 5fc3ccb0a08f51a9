import os

import pytest

from woqtool.base.errors import MachineError
from woqtool.runtime import sycl

REQUIRED = os.environ.get("WOQ_TEST_DEVICE")  # when it is set, nothing here may skip


@pytest.fixture(autouse=True)
def device():
    """The device's name."""
    try:
        sycl.open_device(REQUIRED or "sycl")
    except MachineError as error:
        if REQUIRED:
            raise
        pytest.skip(str(error))
    return REQUIRED or "sycl"


@pytest.fixture(params=[8, 16, 32])
def sub_group(request, device, monkeypatch):
    if request.param not in sycl.list_devices()[int(device.partition(":")[2] or 0)]["sub_groups"]:
        pytest.skip(f"this device has no sub-groups of {request.param}")
    monkeypatch.setenv("WOQ_SYCL_SUB_GROUP", str(request.param))
    assert sycl.open_device(device).handle.sub_group == request.param
