"""Tools that know a module by its exact class, or count its operations, treat ours as they do the plain one."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tilestep as ts
import tilestep.torch as tt

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(nn.Module):
    def __init__(self, source):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.last = source.LSTM(4, 8), source.GRU(8, 8), source.GRUCell(8, 3)

    def forward(self, x):
        return self.last(self.second(self.first(x)[0])[0][-1])


def by_thop(model):
    import thop

    return thop.profile(model, (torch.ones(5, 3, 4),), verbose=False)[0]


def by_ptflops(model):
    from ptflops import get_model_complexity_info

    options = {"as_strings": False, "print_per_layer_stat": False}
    return [get_model_complexity_info(model, (3, 4), backend=backend, **options)[0] for backend in ("pytorch", "aten")]


def by_opacus(model):
    from opacus.validators import ModuleValidator

    errors = ModuleValidator.validate(model)
    return [*map(str, errors)] and ([*map(str, errors)], type(ModuleValidator.fix(model).first))


def by_quantising(model):
    quantised = torch.ao.quantization.quantize_dynamic(model)
    return [type(part) for part in quantised.children()], quantised(torch.ones(5, 3, 4)).tolist()


def by_counting_flops(model):
    with FlopCounterMode(display=False) as counter:
        model(torch.ones(5, 3, 4)).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("tool", [by_thop, by_ptflops, by_opacus, by_quantising, by_counting_flops])
def test_as_on_the_plain_model(tool):
    plain = Model(nn)
    found = [tool(model) for model in (tt.accelerate(copy.deepcopy(plain)), Model(tt))]
    expected = tool(plain)
    assert expected and found == [expected] * 2


def test_a_users_cell_has_its_products_counted():
    with FlopCounterMode(display=False) as counter:
        tt.Recurrent(ts.cells.gru, 4, 8)(torch.ones(5, 3, 4))
    assert counter.get_total_flops() == 2 * 5 * 3 * (4 + 8) * 3 * 8
