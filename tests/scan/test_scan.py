"""`tilestep.torch.scan` means what the loop means, alone and among PyTorch's other features."""

import copy
import io
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from scan_checks import SCALE, Elman, assert_all_close, assert_like_loop, decay, outputs_and_gradients
from torch import nn

import tilestep as ts
import tilestep.torch as tt
from tilestep.bench.scans_torch import loop

pytestmark = pytest.mark.filterwarnings("error:scan runs")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Bound(Elman):
    def forward(self, x):
        return super().forward(tt.scan, x)


def test_nests_of_any_type_and_reverse():
    class Count(NamedTuple):
        total: torch.Tensor
        seen: torch.Tensor

    def step(carry, x):
        count = Count(carry["count"].total + x[0], carry["count"].seen | (x[0] > 2))
        return {"count": count, "label": carry["label"]}, [count.total, None]

    carry = {"count": Count(torch.tensor(0), torch.tensor(False)), "label": "sum"}
    last, ys = tt.scan(step, carry, (torch.arange(4), None), reverse=True)
    assert last == {"count": Count(6, True), "label": "sum"}
    assert [ys[0].tolist(), ys[1]] == [[6, 6, 5, 3], None]


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_short_sequences(steps):
    last, ys = tt.scan(decay, torch.ones(3), torch.zeros(steps, 3))
    assert last.tolist() == [SCALE**steps] * 3
    assert ys.shape == (steps, 3)


def test_an_empty_batch_has_gradients():
    assert_like_loop(Elman(), torch.zeros(5, 0, 4))


@pytest.mark.parametrize("first", [0.0, torch.zeros(1), torch.zeros(3, dtype=torch.int64)])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_carry_may_take_its_form_at_the_first_step(first, reverse):
    xs = torch.randn(5, 3)
    last, ys = loop(decay, first, xs.flip(0) if reverse else xs)
    torch.testing.assert_close(tt.scan(decay, first, xs, reverse=reverse), (last, ys.flip(0) if reverse else ys))


def test_an_early_end_with_gradients():
    xs = torch.ones(50, 3, requires_grad=True)
    ours, theirs = (scan(decay, torch.zeros(3), xs, until=lambda h: h.sum() > 5.5) for scan in (tt.scan, loop))
    assert len(ours[1]) == 4
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*[torch.autograd.grad(ys.sum(), xs) for _, ys in (ours, theirs)])


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_reset_are_as_for_a_cell(reverse):
    cell, x, h = nn.RNNCell(4, 6), torch.randn(5, 3, 4), torch.randn(3, 6)
    lengths, reset = torch.tensor([5, 0, 3]), torch.rand(5, 3) < 0.3
    x[3:, 2] = torch.nan
    weights = [weight.detach().numpy() for weight in cell.parameters()]
    options = {"lengths": lengths.numpy(), "reset": reset.numpy(), "reverse": reverse}
    y, last = ts.cells.elman(x.numpy(), *weights, state=h.numpy(), **options)
    found = tt.scan(lambda h, x: (cell(x, h),) * 2, h, x, lengths=lengths, reset=reset, reverse=reverse)
    assert_all_close(found, [torch.tensor(last), torch.tensor(y)])
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(found[1].sum(), cell.parameters()))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"xs": None}, ValueError, "give xs, or the number of steps"),
        ({"length": 4}, ValueError, r"must agree on a number of steps, but they give \[5, 4\]"),
        ({"xs": [1, 2]}, TypeError, "xs holds a int"),
        ({"lengths": [1, 2, 9]}, ValueError, "lengths run from 1 to 9; expected 0 to 5"),
        ({"lengths": [1, 2]}, ValueError, "lengths and reset are for 2 rows"),
        ({"step": lambda h, x: h + x}, TypeError, r"step must return \(carry, y\)"),
        ({"xs": torch.zeros(5, 2)}, RuntimeError, "The size of tensor a"),
    ],
)
def test_mistakes(arguments, error, message):
    with pytest.raises(error, match=message):
        tt.scan(**{"step": decay, "carry": torch.zeros(3), "xs": torch.zeros(5, 3)} | arguments)


@pytest.mark.parametrize("token", [7, -1])
def test_a_bad_token_at_a_late_step_raises(token):
    embedding = nn.Embedding(7, 3)
    with pytest.raises(IndexError), torch.no_grad():
        tt.scan(lambda h, x: decay(h, embedding(x)), torch.zeros(3), torch.tensor([1, 2, 3, token]))


def test_other_devices_and_transforms_get_the_loop():
    xs = torch.randn(2, 5, 3)
    assert tt.scan(decay, torch.zeros(3, device="meta"), xs[0].to("meta"))[1].shape == (5, 3)
    for transform in (
        torch.vmap,
        lambda f: torch.func.jacfwd(lambda xs: f(xs[0])),
        lambda f: torch.func.jacrev(lambda xs: f(xs[0])),
    ):
        ours, theirs = (
            transform(lambda x, scan=scan: scan(decay, torch.zeros(3), x)[1])(xs) for scan in (tt.scan, loop)
        )
        torch.testing.assert_close(ours, theirs)


def test_gradients_of_gradients_and_a_second_backward_pass():
    model, x = Elman(), torch.randn(5, 3, 4, requires_grad=True)

    def penalty(scan):
        y = model(scan, x)
        (first,) = torch.autograd.grad(y.sum(), x, retain_graph=True)
        (again,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return first, *torch.autograd.grad(again.square().sum(), model.parameters())

    assert_all_close(penalty(tt.scan), penalty(loop))


def test_saved_tensor_hooks_and_checkpointing():
    model, x = Elman(), torch.randn(4, 3, 5).permute(2, 1, 0)
    expected = outputs_and_gradients(model, loop, [x])
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().contiguous(), lambda tensor: tensor):
        assert_all_close(outputs_and_gradients(model, tt.scan, [x]), expected)

    def checkpointed(*args):
        return torch.utils.checkpoint.checkpoint(tt.scan, *args, use_reentrant=False)

    other = Elman()
    other.load_state_dict(model.state_dict())
    other.step = lambda h, x: model.step(h, x)  # so that it is recorded in the forward pass, and not in the second one
    y = other(checkpointed, x)
    assert_all_close(*[torch.autograd.grad(each.sum(), model.parameters()) for each in (y, model(loop, x))])


def test_a_weight_that_is_replaced_before_the_backward_pass_raises():
    model = Elman()
    y = model(tt.scan, torch.randn(5, 3, 4))
    model.linear.weight.data = torch.zeros(1, 10)
    with pytest.raises(RuntimeError, match=r"was torch.float32\[6, 10\] in the forward pass"):
        y.sum().backward()


def test_autocast_and_inference_mode():
    model, x = Elman(), torch.randn(5, 3, 4)
    with torch.autocast("cpu"):
        ours, theirs = (outputs_and_gradients(model, scan, [x]) for scan in (tt.scan, loop))
    assert [y.dtype for y in ours] == [y.dtype for y in theirs]
    assert_all_close(ours, theirs, 2e-2)
    with torch.inference_mode():
        torch.testing.assert_close(model(tt.scan, x), model(loop, x))


def test_on_the_interpreter():
    with ts.interpreted():
        assert_like_loop(Elman(), torch.randn(3, 2, 4))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile(fullgraph):
    model, x = Elman(), torch.randn(5, 3, 4)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=fullgraph)
    assert_all_close(outputs_and_gradients(compiled, tt.scan, [x]), outputs_and_gradients(model, loop, [x]))
    assert fullgraph or "Fused" in compiled(tt.scan, x).grad_fn.name()


def test_distributed_data_parallel():
    model, x = Elman(), torch.randn(5, 3, 4)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(twin := copy.deepcopy(model))
        for _ in range(2):
            parallel(tt.scan, x).sum().backward()
            model(loop, x).sum().backward()
        del parallel  # as the group's last owner it would wait, holding the GIL, for a thread that may need that
    finally:
        torch.distributed.destroy_process_group()
    assert_all_close(*[[weight.grad for weight in each.parameters()] for each in (twin, model)])


FREE = ({0: torch.export.Dim("steps", min=3), 1: torch.export.Dim("batch", min=2)},)


def test_export_keeps_the_scan_whole():
    model, file = Bound(), io.BytesIO()
    torch.export.save(torch.export.export(model, (torch.randn(5, 3, 4),), dynamic_shapes=FREE), file)
    loaded, x = torch.export.load(file).module(), torch.randn(9, 2, 4)
    ours, theirs = loaded(x), Elman.forward(model, loop, x)
    torch.testing.assert_close(ours, theirs)
    assert_all_close(
        *[torch.autograd.grad(y.sum(), each.parameters()) for y, each in [(ours, loaded), (theirs, model)]]
    )


def test_export_follows_the_step_into_the_modules_that_it_calls():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(4, 4)

        def forward(self, h, x):
            return (self.inner(h) + x,) * 2

    class Model(nn.ModuleList):
        def forward(self, x, scan=tt.scan):
            return scan(self[0], torch.zeros_like(x[0]), x)[1]

    model, x = Model([Block()]), torch.randn(9, 2, 4)
    exported = torch.export.export(model, (torch.randn(5, 3, 4),), dynamic_shapes=FREE)  # before any eager call
    torch.testing.assert_close(exported.module()(x), model(x, loop))


def test_a_stored_program_still_runs():
    """The file is `Bound`, exported as above by the first release that had `scan`."""
    loaded, model, x = torch.export.load(Path(__file__).with_name("elman.pt2")).module(), Bound(), torch.randn(9, 2, 4)
    model.load_state_dict(loaded.state_dict())
    torch.testing.assert_close(loaded(x), Elman.forward(model, loop, x))


def test_freeze():
    model, x = Bound(), torch.randn(9, 2, 4)
    frozen = tt.freeze(model, torch.randn(5, 3, 4), dynamic_shapes=FREE)
    torch.testing.assert_close(frozen(x), Elman.forward(model, loop, x).detach())
