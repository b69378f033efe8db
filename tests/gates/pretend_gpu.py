"""CUDA's rules on where a tensor may be used, on a machine without a GPU. The arithmetic stays the CPU's."""

import sys
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
_TAKE_HOST_INDICES = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as"}
_ON_GPU = weakref.WeakKeyDictionary()  # by storage


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _on_gpu(value):
    """Of a tensor or a device. What autograd made out of sight, in a backward pass, is taken to be on the GPU."""
    if isinstance(value, Tensor):
        with torch._C.DisableTorchFunction():
            return _ON_GPU.get(value.untyped_storage(), torch._C._current_graph_task_id() >= 0)
    return isinstance(value, torch.device | str) and torch.device(value).type == "cuda"


def _placed(result, on_gpu):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(result):
            _ON_GPU.setdefault(tensor.untyped_storage(), on_gpu)
    return result


def _asks_for_gpu(name, args, kwargs):
    """None if the call names no device."""
    named = [CPU if name == "cpu" else kwargs.get("device"), *(args[1:2] if name == "to" else ())]
    return next((_on_gpu(value) for value in named if isinstance(value, Tensor | torch.device | str)), None)


def _require_one_device(name, args, tensors):
    if name in _TAKE_HOST_INDICES and _on_gpu(args[0]):
        tensors = _tensors(args[2:]) if _tensors(args[1]) else []
    if any(tensor.dim() and not _on_gpu(tensor) for tensor in tensors):
        raise RuntimeError(f"{name} got tensors on the CPU and on the GPU")


class _PretendGPU(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        tensors = _tensors((args, kwargs))
        places = [_on_gpu(tensor) for tensor in (tensors[:1] if name in _MAY_MIX else tensors)]
        if name == "__get__" and places[0]:
            told = {"device": GPU, "is_cuda": True, "is_cpu": False}
            return told.get(func.__self__.__name__, _placed(func(*args), True))
        if name in ("numpy", "__array__", "pin_memory") and places[0]:
            raise TypeError(f"{name} needs a tensor on the CPU")
        if name == "pin_memory":
            return _placed(args[0].clone(), False)
        if (wanted := _asks_for_gpu(name, args, kwargs)) is None:
            if any(places) and name not in _MAY_MIX:
                _require_one_device(name, args, tensors)
            return _placed(func(*args, **kwargs), any(places))
        args = [CPU if isinstance(value, torch.device | str) and name == "to" else value for value in args]
        result = func(*args, **({**kwargs, "device": CPU} if "device" in kwargs else kwargs))
        return _placed(tree_map_only(Tensor, Tensor.clone, result) if places[:1] == [not wanted] else result, wanted)


def _forget_tables():
    """One that was made unseen, by an earlier test, would be taken for autograd's."""
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith(("epgate.gates.", "epgate.oracles.")) else ():
            if callable(value) and hasattr(value, "cache_clear"):
                value.cache_clear()


@contextmanager
def pretend_gpu():
    _forget_tables()
    grad, from_numpy = torch.autograd.grad, torch.from_numpy
    with (
        patch.multiple(
            torch.cuda,
            synchronize=lambda *_: None,
            memory_reserved=lambda *_: 0,
            is_current_stream_capturing=lambda: False,
            _lazy_init=lambda: None,
        ),
        # So that the mode stays on in backward passes.
        patch("torch.autograd.has_torch_function", lambda tensors: False),
        patch("torch._tensor.has_torch_function_unary", lambda tensor: False),
        patch("torch.autograd.grad", lambda *args, **kwargs: _placed(grad(*args, **kwargs), True)),
        patch("torch.from_numpy", lambda array: _placed(from_numpy(array), False)),
        _PretendGPU(),
    ):
        yield GPU
