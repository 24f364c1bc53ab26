"""Which of torch's operators a run uses, against what torch's own tables say of other devices."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torchgen
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lhopt_env import LHOpt
from lhopt_env.devices import without_autocast


class Recorded(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.name().removeprefix("aten::"), args))
        return function(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def calls():
    """Of open-ended, validated runs of a model in two precisions."""
    recorded = Recorded()
    for rule in ("shampoo", "muon", "adamw"):
        model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 16), nn.Linear(16, 4)).bfloat16()
        model[1].float()
        optimizer = LHOpt(model, rule=rule, validate=lambda: 1.0, accumulation=2)
        for _ in range(6):
            model(torch.randn(4, 8).bfloat16()).float().square().mean().backward()
            with recorded:
                optimizer.step()
    return recorded.calls


def test_mps_has_every_operator(calls):
    text = (Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml").read_text()
    entries = {part.partition("(")[0]: part for part in re.sub(r"#.*", "", text).split("- func: ")}

    def on_mps(name):
        entry = entries[name]
        if delegate := re.search(r"structured_delegate: (\S+)", entry):
            entry = entries[delegate[1]]
        return "dispatch:" not in entry or bool(re.search("MPS|Composite|ufunc_inner_loop", entry))

    assert not on_mps("take")
    # The code asks for a CPU or CUDA before it uses these two.
    missing = {name for name, _ in calls if name in entries and not on_mps(name)}
    assert missing <= {"_fused_adamw_", "set_.source_Storage_storage_offset"}


def test_no_copy_of_many_tensors_writes_several_dtypes(calls):
    written = {frozenset(each.dtype for each in args[0]) for name, args in calls if name == "_foreach_copy_"}
    assert len(written) > 1
    assert {len(dtypes) for dtypes in written} == {1}


def test_autocast_is_left_on_mps_too():
    torch.set_autocast_enabled("mps", True)
    try:
        with without_autocast(torch.device("mps")):
            assert not torch.is_autocast_enabled("mps")
    finally:
        torch.set_autocast_enabled("mps", False)


@pytest.mark.parametrize("settings", [{}, {"rule": torch.optim.AdamW}, {"clipping": "value"}], ids=str)
def test_a_step_makes_no_upload_that_waits_for_the_stream(settings):
    model = nn.Sequential(nn.Linear(8, 9), nn.Linear(9, 10))
    optimizer = LHOpt(model, 10_000, policy=None, **settings)
    model(torch.randn(4, 8)).sum().backward()
    optimizer.step()
    with mock.patch.object(torch.Tensor, "new_tensor", autospec=True, side_effect=torch.Tensor.new_tensor) as uploads:
        optimizer.step()
    assert not uploads.called
