"""Every private name of PyTorch that the adapter uses, and its two patches. Read this file against a new release."""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, _empty_strided_cpu  # type: ignore[attr-defined]
from torch._C._functorch import (
    CInterpreter,
    is_functorch_wrapped_tensor,
    is_legacy_batchedtensor,
    peek_interpreter_stack,
)
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_leaves

Function = TypeVar("Function", bound=Callable[..., Any])

apply_function = torch._C._FunctionBase.__dict__["apply"]  # `Function.apply`, where no transform can be on
empty_strided = _empty_strided_cpu  # takes a shape, strides and a type, and skips the dispatcher
count_dispatch_modes = torch._C._len_torch_dispatch_stack
is_autocast_on = torch._C._is_any_autocast_enabled
is_batched_gradient = is_legacy_batchedtensor  # from `is_grads_batched`
is_from_transform = is_functorch_wrapped_tensor  # which it may have outlived
is_tracing = torch._C._is_tracing
stands_for_zeros = Tensor._is_zerotensor


def c_interface() -> ctypes.CDLL:
    """It has PyTorch's stable C functions. Outside Windows, a look-up in it reaches all that PyTorch links."""
    return ctypes.CDLL("torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__)


def handle_word() -> int:
    """Which word of a tensor's Python object is the `at::Tensor`, whose address those functions take."""
    tensor = empty_strided((0,), (1,), torch.uint8)
    words = (ctypes.c_size_t * (torch._C.TensorBase.__basicsize__ // 8)).from_address(id(tensor))
    return [*words].index(tensor._cdata)


def has_no_values(tensor: Tensor) -> bool:
    return tensor.is_meta or is_fake(tensor)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_in_transform() -> bool:
    # Other tests for a transform break the graph in PyTorch 2.11, or leave a node in it.
    return isinstance(peek_interpreter_stack(), CInterpreter) or is_in_forward_mode()


def is_watched() -> bool:
    """Whether a dispatch mode other than the compiler's is on, such as one that counts operations."""
    return not all(mode.is_infra_mode() for mode in _get_current_dispatch_mode_stack())


def guard_of(tensors: Sequence[Tensor], any_sizes: bool = False) -> Callable[..., bool]:
    """Tells whether other tensors are like these, in the time that Python takes to look at one.

    It compares class, type, device, shape, strides, `requires_grad` and dispatch keys: the thread's too, so that any
    mode or transform shows. With `any_sizes`, it compares ranks in place of shapes and strides.
    """
    if len(set(map(id, tensors))) < len(tensors):  # one guard refuses a tensor that comes twice
        guards = [guard_of([tensor], any_sizes) for tensor in tensors]
        return lambda *others: all(map(operator.call, guards, others))
    free: Any = [[None] * tensor.dim() for tensor in tensors] if any_sizes else None
    return TensorGuards(*tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free).check


def current_weights(module: nn.Module, names: Iterable[str]) -> list[Any]:
    """A parametrisation or pruning puts an attribute in a parameter's place."""
    parameters = module._parameters
    return [parameters[name] if name in parameters else getattr(module, name) for name in names]


def step_weights(module: nn.RNNCellBase) -> Sequence[Any]:
    own = module._parameters
    try:
        weights = own["weight_ih"], own["weight_hh"], own["bias_ih"], own["bias_hh"]
    except KeyError:
        weights = module.weight_ih, module.weight_hh, module.bias_ih, module.bias_hh  # type: ignore[assignment]
    return weights[:2] if weights[2] is None and weights[3] is None else weights


def flat_weights(module: nn.RNNBase) -> Sequence[Any]:
    """Those that PyTorch's `forward` would use. It prefers its own list, which some code fills directly."""
    if not is_dynamo_compiling():
        listed, parameters = module._flat_weights, module._parameters
        if len(listed) == len(parameters) and all(map(operator.is_, parameters.values(), listed)):
            return listed
    if torch.compiler.is_compiling():
        return current_weights(module, module._flat_weights_names)
    module._update_flat_weights()
    return module._flat_weights


def flat_weight_names(module: nn.RNNBase) -> list[str]:
    return module._flat_weights_names


def revision_of(module: nn.Module, parameters: Sequence[Tensor]) -> list[Any]:
    """Differs once the module has other parameters, or PyTorch has written to these or converted them."""
    states = [(None if p.is_inference() else p._version, p.data_ptr()) for p in parameters]
    return [*map(id, module._parameters.values()), *states]


def after_loading(module: nn.Module, hook: Callable[..., None]) -> None:
    if hook not in module._load_state_dict_post_hooks.values():
        module.register_load_state_dict_post_hook(hook)


def guards_of(program: Any) -> Callable[[tuple[Any, ...]], None]:
    """A function that refuses arguments whose sizes an exported program does not hold for. It keeps no weights."""
    guards = program.module()._guards_fn

    def check(arguments: tuple[Any, ...]) -> None:
        try:
            guards(*tree_leaves(arguments))
        except AssertionError as error:
            raise ValueError(f"these sizes are not among those that the module was frozen for. {error}") from None

    return check


def constant_to_dynamo(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


# The patch of torch.nn


def is_pytorchs_own(forward: Any) -> bool:
    return getattr(forward, "__globals__", None) is vars(nn.modules.rnn)


def diverted(original: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
    """A `forward` that offers the calls of accelerated modules to `ours`, which gives None to decline.

    It has the original's source, file and globals, so TorchScript compiles the original, and Dynamo, which has rules
    by file, treats the two alike.
    """

    def forward(self: Any, input: Any, hx: Any = None, *, reset: Any = None) -> Any:
        # Another class may have borrowed the method.
        results = None if getattr(self, "_acceleration", None) is None else ours(self, input, hx, reset)
        if results is not None:
            return results
        return original(self, input, hx) if reset is None else original(self, input, hx, reset=reset)

    place = {name: getattr(original.__code__, name) for name in ("co_filename", "co_firstlineno")}
    code = forward.__code__.replace(**place)
    moved = FunctionType(code, original.__globals__, None, forward.__defaults__, forward.__closure__)
    moved.__kwdefaults__ = forward.__kwdefaults__
    return functools.wraps(original)(moved)


# The patch of Dynamo. It refuses nn.RNN, nn.GRU and nn.LSTM unless `allow_rnn` is set. That setting holds for one
# thread only, and has plain modules unrolled for each length; so it is set just while Dynamo looks at one of ours.

_DYNAMO = "torch._dynamo"


def _admit_accelerated_modules() -> None:
    from torch._dynamo import config
    from torch._dynamo.variables.builder import VariableBuilder

    wrap = VariableBuilder.wrap_module

    def wrap_module(builder: Any, value: Any) -> Any:
        is_ours = isinstance(value, nn.RNNBase) and getattr(value, "_acceleration", None) is not None
        with config.patch(allow_rnn=config.allow_rnn or is_ours):
            return wrap(builder, value)

    VariableBuilder.wrap_module = wrap_module  # type: ignore[method-assign,assignment]


class _AfterDynamoIsImported:
    """Importing Dynamo takes a second, which is left to whoever uses it."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _DYNAMO else None
        if spec:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                _admit_accelerated_modules()

            spec.loader.exec_module = exec_module
        return spec


if _DYNAMO in sys.modules:
    _admit_accelerated_modules()
else:
    sys.meta_path.insert(0, _AfterDynamoIsImported())


# What `scan` needs to record a step

without_dynamo = torch._disable_dynamo


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation would import it


def schema_of(operation: Any) -> torch.FunctionSchema:
    return operation._schema


def custom_node(tensor: Tensor) -> Any:
    """The call of an `autograd.Function` that gave the tensor, or None."""
    return tensor.grad_fn if isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction) else None


def results_of(node: Any) -> list[Any]:
    """Each has a `shape` and a `dtype`."""
    return node._input_metadata


def global_hooks() -> tuple[Any, ...]:
    module = nn.modules.module
    forward = module._global_forward_hooks, module._global_forward_pre_hooks
    return *forward, module._global_backward_hooks, module._global_backward_pre_hooks


MODULE_CALL = nn.Module._call_impl.__code__  # which runs the hooks and `forward`
MODULE_TABLES = frozenset(vars(nn.Module())) - {"training"}
tables_of = operator.itemgetter(
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)  # takes a module's `vars`


@constant_to_dynamo
def wants_one_graph() -> bool:
    """Whether Dynamo, which must be tracing, may not break its graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return tracer.one_graph or tracer.export


def decomposed(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs an operation as the others that C++ defines it by, or gives NotImplemented. `decompose` imports SymPy."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), key)
    return operation._op_dk(key, *args, **kwargs) if is_composite else NotImplemented


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
