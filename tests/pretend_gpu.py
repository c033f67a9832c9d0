"""`with pretend_gpu():` makes device="cuda" work on a CPU, and fail where a real GPU would."""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten, T, GPU = torch.ops.aten, torch.Tensor, torch.device("cuda", 0)
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
BAGS = {aten._embedding_bag, aten._embedding_bag_forward_only}


def storage(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def on_gpu(tensor):
    return getattr(storage(tensor), "on_gpu", False)


def placed(tensor, gpu):
    storage(tensor).on_gpu = gpu
    return tensor


class Kernels(TorchDispatchMode):
    """Results lie where their inputs do, and inputs must lie together."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, T)]
        if op.overloadpacket is aten.copy_ or not any(map(on_gpu, inputs)):
            return result
        checked = inputs
        if op.overloadpacket in INDEXING:  # CPU indices may select from a GPU tensor
            checked = [x for x in args if isinstance(x, T)]
        if op.overloadpacket in BAGS:  # torch makes its third input, the offsets, out of our sight
            checked = inputs[:2] + inputs[3:]
        # Backward formulas make new tensors in C++, on what they take to be the CPU.
        if not self.backward and any(x.ndim and not on_gpu(x) for x in checked):
            raise RuntimeError(f"{op} got tensors on both the CPU and the GPU")
        for x in tree_leaves(result):
            if isinstance(x, T):
                placed(x, True)
        return result

    @property
    def backward(self):
        return torch._C._current_graph_task_id() >= 0


class Surface(TorchFunctionMode):
    """`.device`, `.to`, `.cpu`, `.numpy` and `device=`."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function == T.device.__get__:
            return GPU if on_gpu(args[0]) else function(*args)
        if function in (T.numpy, T.__array__) and on_gpu(args[0]):
            raise TypeError("can't convert a GPU tensor to numpy")
        if function is T.cpu:
            return placed(args[0].clone(), False) if on_gpu(args[0]) else args[0]
        if function is T.to:
            tensor, *rest = args
            device, dtype, _, _ = torch._C._nn._parse_to(*rest, **kwargs)
            gpu = on_gpu(tensor) if device is None else device.type == "cuda"
            gpu = on_gpu(rest[0]) if rest and isinstance(rest[0], T) else gpu
            return placed(tensor.to(dtype or tensor.dtype, copy=gpu != on_gpu(tensor)), gpu)
        if function is torch.nn.functional.one_hot:  # it makes its zeros in C++
            return placed(function(placed(args[0].clone(), False), *args[1:]), on_gpu(args[0]))
        if kwargs.get("device") is not None and function is not torch._C._nn._parse_to:
            gpu = torch.device(kwargs["device"]).type == "cuda"
            if gpu and kwargs.get("generator") is not None:
                raise RuntimeError("a CPU generator cannot draw on the GPU")
            return placed(function(*args, **kwargs | {"device": "cpu"}), gpu)
        if function in (T.new_tensor, T.__deepcopy__):
            return placed(function(*args, **kwargs), on_gpu(args[0]))
        return function(*args, **kwargs)


@contextlib.contextmanager
def pretend_gpu():
    with Kernels(), Surface():
        yield
