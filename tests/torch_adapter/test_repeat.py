import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilestep.torch as tt
from tilestep.torch import repeat


@settings(max_examples=20)
@given(st.randoms(use_true_random=True))
def test_matches_pytorch(random):
    shape = [random.randint(0, 5) for _ in range(random.randint(0, 3))]
    dtype = random.choice([torch.float32, torch.float32, torch.complex64, torch.int64, torch.bool])
    x = (torch.randn(shape[::-1]) * 9).to(dtype).permute(list(range(len(shape)))[::-1])
    dim = random.choice([None, *range(-len(shape), len(shape))])
    rows = x.numel() if dim is None else shape[dim]
    repeats = random.choice([random.randint(0, 3), torch.tensor(2), torch.randint(4, (2 * rows,))[::2]])
    x.requires_grad_(x.is_floating_point() or x.is_complex())
    found, expected = tt.repeat_interleave(x, repeats, dim), torch.repeat_interleave(x, repeats, dim)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    if x.requires_grad:
        seed = torch.randn_like(expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, x, seed) for y in (found, expected)))


def test_indices(launches):
    counts = torch.tensor([2, 0, 3], dtype=torch.int32)
    torch.testing.assert_close(tt.repeat_interleave(counts), torch.repeat_interleave(counts))
    assert launches


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("way", ["one count", "counts", "counts and size", "a count in a tensor"])
def test_changing_sizes_take_the_shortcut(way, trains, monkeypatch):
    def check(rows, dim, transposed):
        x = (torch.randn(40, rows).T if transposed else torch.randn(rows, 40)).requires_grad_(trains)
        repeats = {"one count": 2, "a count in a tensor": torch.tensor(2)}.get(way, torch.arange(rows) % 3)
        size = int(repeats.sum()) if way == "counts and size" else None
        found, expected = (module.repeat_interleave(x, repeats, dim, output_size=size) for module in (tt, torch))
        assert torch.equal(found, expected)
        if trains:
            seed = torch.randn_like(found)
            torch.testing.assert_close(*(torch.autograd.grad(y, x, seed) for y in (found, expected)))

    for rows in (5, 9, 14, 70, 90):
        check(rows, 0, False), check(rows, -2, True)
    monkeypatch.setattr(repeat, "_checked_call", None)
    check(8, 0, False), check(80, 0, False), check(11, -2, True)


@pytest.mark.parametrize("size", [0, 16])
def test_a_storage_that_has_shrunk(size):
    x, counts = torch.ones(100, 3), torch.ones(50, dtype=torch.int64)
    rows, columns, whole = x[50:], x[50:].T, counts.clone()
    x.untyped_storage().resize_(size), counts.untyped_storage().resize_(size)
    for arguments in [(rows, 2, 0), (rows, 2), (columns, 2), (rows, whole, 0), (whole, counts), (counts,)]:
        with pytest.raises(RuntimeError, match="storage"):
            tt.repeat_interleave(*arguments)


def test_every_kind_of_derivative():
    x, counts = torch.randn(3, 2, dtype=torch.float64, requires_grad=True), torch.tensor([2, 0, 3])

    def call(x):
        return tt.repeat_interleave(x, counts, 0, output_size=5)

    assert torch.autograd.gradcheck(call, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(call, x)
    torch.testing.assert_close(torch.vmap(call, 1, 1)(x), call(x))


def test_compile_with_a_size_that_depends_on_the_counts():
    compiled, x = torch.compile(tt.repeat_interleave, fullgraph=True, backend="aot_eager"), torch.randn(3, 2)
    for counts in torch.tensor([[2, 0, 3], [1, 1, 7]]):
        assert torch.equal(compiled(x, counts, 0), x.repeat_interleave(counts, 0))


@pytest.mark.parametrize(
    ("counts", "size", "message"),
    [
        ([-1, -1, 2], 0, "-1"),
        ([9, -9, 0], 0, "-9"),
        ([2**63 - 1, 2**63 - 1, 2], None, "no array can hold|must not be negative"),
        ([2**62, 2**62, 0], None, "no array can hold"),
        ([2, 3, 5], 9, "output_size is 9; expected 10"),
        ([2, 3, 5], 2**50, "expected 10"),
        ([2, 3], None, "expected 1 count, or 3"),
        ([1.0, 1.0, 1.0], None, "int32 or int64"),
    ],
)
def test_wrong_counts(counts, size, message):
    for rows in (2, 4, 3):  # so that a shortcut sees them first
        tt.repeat_interleave(torch.ones(rows), torch.full((rows,), 3), output_size=None if size is None else 3 * rows)
    with pytest.raises(RuntimeError, match=message):
        tt.repeat_interleave(torch.ones(3), torch.tensor(counts), output_size=size)


@pytest.mark.parametrize("inference", [False, True])
def test_the_counts_may_change_before_backward(inference):
    x = torch.ones(2, requires_grad=True)
    with torch.inference_mode(inference):
        counts = torch.tensor([1, 2])
    y = tt.repeat_interleave(x, counts)
    with torch.inference_mode(inference):
        counts += 1
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [1, 2]


@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize(
    ("few", "counts", "many"),
    [(2, None, 5), (0, None, 5), (2, [1, 2, 3, 4], 10), (0, [2], 2), (2, [1], 7), (2, [1.0, 2.0], 3), (3, [1, 2], 3)],
)
def test_the_operator_checks_its_own_arguments(few, counts, many, summed):
    rows, size = (many, few) if summed else (few, many)
    with pytest.raises(ValueError, match=r"repeat|output_size"):
        torch.ops.tilestep.repeat_rows(torch.ones(rows, 3), counts and torch.tensor(counts), 0, size, summed)
