"""Compiled functions against torch, member by member."""

import subprocess

import pytest
import torch
from torch.nn import functional as F

from lhopt_env.backends.c import kernel as kernels
from lhopt_env.backends.c.kernel import Kernel, Refused
from lhopt_env.backends.c.rows import RowKernel
from lhopt_env.compiler.toolchain import Toolchain, Unsupported, kernel_folder, toolchain
from lhopt_env.files import write_atomically
from lhopt_env.optim.native.library import library

pytestmark = pytest.mark.skipif(library() is None, reason="needs a C compiler")
# More than one block of any width, and a last block that is not full.
MEMBERS = 19


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def check(function, own, shared=(), tools=None, **tolerance):
    example, stacked = [*(tensor[0] for tensor in own), *shared], [True] * len(own) + [False] * len(shared)
    found = Kernel(function, example, stacked, tools or toolchain())(*own, *shared)
    expected = [function(*(tensor[member] for tensor in own), *shared) for member in range(len(own[0]))]
    for ours, theirs in zip(found, zip(*expected, strict=True), strict=True):
        torch.testing.assert_close(ours, torch.stack(theirs), equal_nan=True, **tolerance)


def test_functions_are_right_to_their_last_digits_and_pass_nan_and_infinity_on():
    def functions(x):
        compared = [x.clamp(-1, 2), x.maximum(-x), x.minimum(x * x), x.relu(), x.amax(0), torch.where(x > 1, x, 3.0)]
        return [
            x.exp(),
            x.tanh(),
            x.sigmoid(),
            x.log(),
            x.sqrt(),
            x.rsqrt(),
            x.erf(),
            x.expm1(),
            x.abs(),
            x**3,
            *compared,
        ]

    x = torch.randn(MEMBERS, 200) * torch.logspace(-6, 1.2, 200)
    x[3, :8] = torch.tensor([0, torch.nan, torch.inf, -torch.inf, 88, 89, -86, -200])
    check(functions, [x], rtol=1e-6, atol=1e-37)


def layers(images, kernel, matrix, table, ids, common):
    """Much of what the compiler knows, on shapes that no tile or vector divides."""
    convolved = F.conv2d(images, kernel, matrix[0, :3], stride=(1, 2), padding=(1, 0))
    products = torch.cat([convolved.flatten(1)[:, :11] @ matrix, common @ matrix, common @ common.T @ common[:, :7]])
    changed = products.clone()
    changed[1:3].mul_(2)
    changed[0] = products.var(0)
    picked = F.embedding(ids, table).transpose(0, 1).reshape(-1)
    return [F.layer_norm(changed, (7,)).log_softmax(0), picked, ids + 1, F.gelu(products).sum(), table.norm(dim=1)]


def inputs_of_layers():
    own = [torch.randn(MEMBERS, *shape) for shape in ((2, 2, 4, 5), (3, 2, 3, 2), (11, 7), (5, 3))]
    return [*own, torch.randint(5, (MEMBERS, 4, 2))], [torch.randn(9, 11) / 3]


@pytest.mark.parametrize("without", ["", "-mno-avx512f", "-mno-avx2"])
def test_layers_match_at_each_width_of_vector(without):
    if without and not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("these are x86's options")
    check(layers, *inputs_of_layers(), tools=Toolchain(f"cc {without}") if without else None, rtol=1e-4, atol=1e-4)


def test_threads_share_the_members(monkeypatch):
    monkeypatch.setattr(kernels, "THREADS_FROM", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check(lambda x: [x @ x.T], [torch.randn(70, 13, 3)])


def test_a_product_too_large_for_the_cache_is_taken_in_parts():
    check(lambda a, b: [a @ b, b.T @ b], [torch.randn(2, 70, 150), torch.randn(2, 150, 67)], rtol=1e-4, atol=1e-4)


def test_a_row_kernel_changes_its_tensors_and_sums_them_at_any_length():
    def function(x, y, rate):
        x.lerp_(y, rate)
        return torch.stack([(x + 1).sum(1), y.norm(dim=1)], dim=1)

    kernel = RowKernel(function, [True, True, False], toolchain())
    for length in (3, 16, 37):
        x, y, rate = torch.randn(5, length), torch.randn(5, length), torch.rand(5, 1)
        twin = x.clone()
        torch.testing.assert_close(kernel([x, y, rate]), function(twin, y, rate))
        torch.testing.assert_close(x, twin)


@pytest.mark.parametrize("index", [-1, 4, 2**24 + 1])
def test_a_bad_index_is_refused(index):
    kernel = Kernel(lambda x, i: [x.gather(0, i)], [torch.ones(4), torch.tensor([0])], [True, True], toolchain())
    with pytest.raises(Refused):
        kernel(torch.ones(2, 4), torch.tensor([[1], [index]]))


@pytest.mark.parametrize(
    "function", [torch.rand_like, torch.sort, torch.Tensor.double, torch.Tensor.long, lambda x: (x > 0).long() * 3]
)
def test_what_floats_in_lanes_cannot_do_is_left_to_torch(function):
    with pytest.raises(Unsupported):
        Kernel(lambda x: [function(x)], [torch.ones(4)], [True], toolchain())


def test_a_library_is_built_once_and_again_if_its_file_is_damaged(tmp_path, monkeypatch):
    tools, source, run, builds = toolchain(), "int answer(void) { return 42; }", subprocess.run, []
    monkeypatch.setattr(subprocess, "run", lambda *arguments, **options: builds.append(1) or run(*arguments, **options))
    monkeypatch.setenv("LHOPT_CACHE", str(tmp_path / "first"))
    assert tools.build(source).answer() == 42
    (kept,) = kernel_folder().iterdir()
    for folder, content, so_far in (("copied", kept.read_bytes(), 1), ("damaged", b"nothing", 2)):
        monkeypatch.setenv("LHOPT_CACHE", str(tmp_path / folder))
        write_atomically(kernel_folder() / kept.name, content)
        assert (tools.build(source).answer(), len(builds)) == (42, so_far)
