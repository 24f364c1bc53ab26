import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from lhopt_env.devices import exact_products

BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)


@pytest.mark.parametrize(
    "device",
    ["stand-in", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))],
)
def test_on_a_device(device):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).with_name("on_device.py")]
    environment = os.environ | {"TEST_DEVICE": device}
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr


def precisions():
    return [backend.fp32_precision for backend in BACKENDS]


@pytest.fixture
def precision_reset():
    yield
    torch.set_float32_matmul_precision("highest")
    for backend in (torch.backends, *BACKENDS):
        backend.fp32_precision = "none"


@pytest.mark.usefixtures("precision_reset")
@pytest.mark.parametrize(
    "lower",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
        lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_products_are_exact_inside_and_as_the_user_set_them_after(lower):
    lower()
    before = precisions()
    with exact_products():
        assert set(precisions()) <= {"none", "ieee"}
    assert precisions() == before
    assert {"tf32", "bf16"} & set(before)


@pytest.mark.usefixtures("precision_reset")
def test_both_of_torchs_ways_to_set_the_precision_go_on_working():
    torch.backends.fp32_precision = "tf32"
    with exact_products():
        pass
    torch.backends.fp32_precision = "ieee"
    assert precisions() == ["ieee", "ieee"]
    torch.set_float32_matmul_precision("high")
    with exact_products():
        pass
    # These raise where the old and the new settings disagree.
    assert (torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32) == ("high", True)
