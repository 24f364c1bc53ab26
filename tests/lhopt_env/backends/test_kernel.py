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


@pytest.mark.parametrize(("stride", "padding"), [((1, 1), (0, 0)), ((2, 1), (1, 3)), ((4, 3), (2, 0))])
def test_a_convolution_and_its_gradients_match_where_the_kernel_skips_or_leaves_the_image(stride, padding):
    def both_ways(images, kernel):
        options = (stride, padding, (1, 1), False, (0, 0), 1)
        output = torch.convolution(images, kernel, None, *options)
        return [output, *torch.ops.aten.convolution_backward(output, images, kernel, [7], *options, [True] * 3)]

    own = [torch.randn(MEMBERS, 11, 2, 4, 8), torch.randn(MEMBERS, 7, 2, 3, 2) / 4]
    check(both_ways, own, rtol=1e-4, atol=1e-4)


def test_rows_that_are_padded_and_results_that_overwrite_an_operand_keep_their_values():
    def function(x):
        square = torch.addmm(x, x, x.T, beta=0.5, alpha=-2)
        return [(square + square.T).relu().view(-1), (x @ x).exp() @ x, x[:1] * x]

    check(function, [torch.randn(MEMBERS, 32, 32) / 8], rtol=1e-4, atol=1e-4)


def test_an_index_and_its_table_may_each_be_shared_or_not():
    def function(table, ids, common_table, common_ids):
        pairs = [(t, i) for t in (table, common_table) for i in (ids, common_ids)]
        rows = [F.embedding(i[0], t) for t, i in pairs]
        chosen = [(t - t.amax(0)).gather(0, i) for t, i in pairs]
        return [*rows, *chosen, *(table.scatter_add(0, i, t) for t, i in pairs)]

    own = [torch.randn(MEMBERS, 4, 5), torch.randint(4, (MEMBERS, 3, 2))]
    check(function, own, [torch.randn(4, 5), torch.randint(4, (3, 2))])


def test_a_nan_on_either_side_wins_a_comparison():
    x = torch.tensor([1, torch.nan, -torch.inf]).expand(MEMBERS, 3).contiguous()
    check(lambda x: [x.maximum(x[:, None]), x.minimum(x[:, None])], [x])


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
