"""Tensors on the made-up card. They are meta tensors that say `cuda:0`, and whose bytes the card counts.

Scalars, and small tensors of integers or fp32, also have a copy on the CPU, for as long as torch's own operations can
work out their values. Engines read such tensors back: maps of experts, lengths, scales. Any other reads as zeros.
"""

import contextlib
import re
import threading
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

CUDA, _META, _CPU = torch.device("cuda", 0), torch.device("meta"), torch.device("cpu")
_KNOWN_BYTES = 1 << 18
_KNOWN_TYPES = (torch.bool, torch.int32, torch.int64, torch.float32)
# Operations written in Python whose bodies must run, since they call the plugin or take much memory.
_FOLLOWED = re.compile(r"^moe_plugin_device::|^(vllm|sglang)::.*(moe|expert|topk|attention|attn|mamba|gdn)")

_aten, _Key = torch.ops.aten, torch._C.DispatchKey
# In inference mode these arrive whole, and their parts may cross between the devices.
_TAKEN_APART = {_aten.to, _aten.type_as, _aten.item, _aten.is_nonzero, _aten.pin_memory, _aten.allclose}
# These change how a tensor sees its storage, and none of its values.
_VIEWS_IN_PLACE = {
    getattr(_aten, f"{name}_")
    for name in ("as_strided", "squeeze", "swapaxes", "swapdims", "t", "transpose", "unsqueeze")
}
_SIZED_BY_VALUES = {
    f"aten::{name}" for name in ("_unique2", "bincount", "nonzero", "nonzero_numpy", "repeat_interleave")
}
_real_device, _really_is_meta = torch._C.TensorBase.device.__get__, torch._C.TensorBase.is_meta.__get__
_storage = torch._C.TensorBase.untyped_storage

_values = {}  # by the address of each storage on the card: its copy, or None
_thread = threading.local()

# What stands in for a compiled operation that returns something and has no meta kernel, by its name.
RESULTS = {
    "aten::is_pinned": lambda *_: True,
    "aten::is_set_to": lambda one, other: one.data_ptr() == other.data_ptr() and _signature(one) == _signature(other),
    "aten::_foreach_copy_": lambda destinations, sources, *_, **__: _copy_each(destinations, sources),
}


def _copy_each(destinations, sources):
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)


def _address(tensor):
    with torch._C.DisableTorchFunction():
        return _storage(tensor)._cdata if _really_is_meta(tensor) else None


def is_on_card(tensor):
    return _address(tensor) in _values


def _says_cuda(tensor):
    return not getattr(_thread, "is_in_kernel", False) and is_on_card(tensor)


def _pointer(tensor):
    """Engines compare these. Nothing follows one."""
    return (_address(tensor) << 12) + tensor.storage_offset() * tensor.element_size()


def _track(tensor, give_back=None):
    address = _address(tensor)
    _values[address] = None

    def forget():
        del _values[address]
        if give_back:
            give_back()

    weakref.finalize(_storage(tensor), forget).atexit = False
    return tensor


def uncounted(shape, stride, dtype):
    """A tensor on the card, over memory that is not torch's: mapped from the host, or had from the driver."""
    return _track(torch.empty_strided(shape, stride, dtype=dtype, device=_META))


def _known(tensor):
    """The same view of the tensor's copy."""
    copy = _values.get(_address(tensor))
    if copy is None or copy.dtype != tensor.dtype:
        return None
    return copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _can_be_known(tensor):
    return _storage(tensor).nbytes() <= (_KNOWN_BYTES if tensor.dtype in _KNOWN_TYPES else tensor.element_size())


def _learn(tensor, value):
    """Nothing is known of the tensor if the value is None."""
    address = _address(tensor)
    if (
        value is None
        or value.numel() > tensor.numel()
        or (tensor.numel() and not value.numel())
        or not _can_be_known(tensor)
    ):
        _values[address] = None
        return
    if _known(tensor) is None:
        with torch.inference_mode(False):
            count = _storage(tensor).nbytes() // tensor.element_size()
            _values[address] = torch.zeros(count, dtype=tensor.dtype, device=_CPU)
    _known(tensor).copy_(value.detach())


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


def _tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors_in(value)
    return found


class OnPaper(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, card):
        super().__init__()
        self._card = card

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if isinstance(operation, torch._ops.HigherOrderOperator):
            return operation(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        name = operation._schema.name
        if name in RESULTS:
            with self:
                return RESULTS[name](*args, **kwargs)
        if operation.overloadpacket in _TAKEN_APART:
            with self:
                return operation._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
        inputs, target = _tensors_in((*args, *kwargs.values())), kwargs.get("device")
        if not (target and target.type == "cuda") and not any(map(is_on_card, inputs)):
            return operation(*args, **kwargs)
        if _FOLLOWED.search(name):
            keys = (_Key.CUDA, _Key.CompositeExplicitAutograd)
            with self:
                return operation._op_dk(next(filter(operation.has_kernel_for_dispatch_key, keys)), *args, **kwargs)
        if operation is _aten.copy_.default:
            return self._copy(*args[:2])
        if operation in (_aten._local_scalar_dense.default, _aten.equal.default) or (target and target.type == "cpu"):
            return operation(*tree_map_only(torch.Tensor, self._read, args), **kwargs)
        if target and target.type == "meta":
            return operation(*args, **kwargs)
        if target:
            kwargs["device"] = _META
        if name in _SIZED_BY_VALUES and "output_size" not in kwargs and operation._overloadname != "self_int":
            result = operation(*tree_map_only(torch.Tensor, self._read, args), **kwargs)
            with self:
                return tree_map_only(torch.Tensor, lambda tensor: tensor.to(CUDA), result)
        return self._run(operation, args, kwargs, inputs)

    def _read(self, tensor):
        if not is_on_card(tensor):
            return tensor
        if self._card.is_capturing:
            raise RuntimeError("the GPU's memory is read while a graph is being captured, which CUDA forbids")
        value = _known(tensor)
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=_CPU) if value is None else value

    def _copy(self, destination, source):
        if is_on_card(destination):
            if _can_be_known(destination):
                _learn(destination, _value_of(torch.as_tensor(source)))
            return destination
        if _really_is_meta(destination):
            return destination
        if type(destination).__name__ == "StandIn" and _known(source) is None:
            raise RuntimeError("expert weights pass through the GPU, where a rehearsal loses their values")
        return destination.copy_(self._read(source))

    def _run(self, operation, args, kwargs, inputs):
        if operation.overloadpacket in _VIEWS_IN_PLACE:
            return _meta_kernel(operation, args, kwargs)
        result = _shapes(operation, args, kwargs | {"generator": None} if "generator" in kwargs else kwargs, inputs)
        if operation.is_view and isinstance(result, torch.Tensor) and is_on_card(result):
            return result
        outputs = [tensor for tensor in _tensors_in([result]) if _really_is_meta(tensor)]
        changed = [tensor for tensor in outputs if not (operation.is_view and is_on_card(tensor))]
        for tensor in changed:
            if not is_on_card(tensor):
                _track(tensor, self._card.allocate(_storage(tensor).nbytes()))
        if operation.namespace == "aten" and any(map(_can_be_known, changed)):
            for tensor, value in zip(outputs, _worked_out(operation, args, kwargs, inputs), strict=False):
                _learn(tensor, value)
        return result


def _value_of(tensor):
    return _known(tensor) if _really_is_meta(tensor) else tensor


def _worked_out(operation, args, kwargs, inputs):
    """The value of each output, or None for each."""
    if "empty" not in operation._schema.name and all(_value_of(tensor) is not None for tensor in inputs):
        args, kwargs = tree_map_only(torch.Tensor, _value_of, (args, kwargs))
        # A kernel that did not run may have left an index out of range.
        with contextlib.suppress(RuntimeError, IndexError):
            return _tensors_in([operation(*args, **kwargs | ({"device": _CPU} if "device" in kwargs else {}))])
    return iter(lambda: None, 0)


_recipes = {}


def _shapes(operation, args, kwargs, inputs):
    """Runs the meta kernel. Many are slow, and every layer repeats the first, so their results are remembered."""
    if operation.is_view or operation.overloadpacket is _aten.set_:
        return _meta_kernel(operation, args, kwargs)
    try:
        key = operation, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values()))
        choice = _recipes.get(key)
    except TypeError:  # of an argument that has no hash
        return _meta_kernel(operation, args, kwargs)
    if choice:
        return choice(inputs)
    result = _meta_kernel(operation, args, kwargs)
    if key[1] == _signature(args) and key[3] == _signature(tuple(kwargs.values())):  # nothing was resized
        _recipes[key] = _recipe(result, inputs)
    return result


def _recipe(result, inputs):
    """What makes such a result from other such inputs, if that is simple."""
    if result is None:
        return lambda _: None
    if type(result) is tuple and all(parts := [_recipe(part, inputs) for part in result]):
        return lambda others: tuple(part(others) for part in parts)
    if not isinstance(result, torch.Tensor) or not _really_is_meta(result):
        return None
    for index, tensor in enumerate(inputs):
        if _address(tensor) == _address(result):
            return (lambda others, index=index: others[index]) if tensor is result else None
    shape, stride, dtype = _signature(result)
    return lambda _: torch.empty_strided(shape, stride, dtype=dtype, device=_META)


def _meta_kernel(operation, args, kwargs):
    _thread.is_in_kernel = True
    try:
        return operation(*args, **kwargs)
    except (NotImplementedError, RuntimeError):
        if operation.namespace == "aten" or operation._schema.returns:
            raise
        return None  # a compiled kernel, which writes to tensors that Python has allocated
    finally:
        _thread.is_in_kernel = False


def install(card):
    """Returns the mode, for this thread to enter. Every thread that starts from now on enters its own."""
    from torch.fx.experimental import _config
    from torch.utils._device import _device_constructors

    Tensor, stock_tensor, stock_list, stock_run = torch.Tensor, torch.tensor, torch.Tensor.tolist, threading.Thread.run
    stock_to, stock_pointer = Tensor.to, Tensor.data_ptr
    Tensor.device = property(lambda tensor: CUDA if _says_cuda(tensor) else _real_device(tensor))
    Tensor.is_cuda = property(_says_cuda)
    Tensor.is_meta = property(lambda tensor: _really_is_meta(tensor) and not _says_cuda(tensor))
    Tensor.get_device = lambda tensor: 0 if is_on_card(tensor) else -1
    Tensor.tolist = lambda tensor: stock_list(tensor.cpu() if is_on_card(tensor) else tensor)
    Tensor.data_ptr = lambda tensor: _pointer(tensor) if is_on_card(tensor) else stock_pointer(tensor)
    Tensor.record_stream = lambda *_: None
    Tensor.pin_memory = lambda tensor, *_, **__: tensor

    def to(tensor, *args, **kwargs):
        """Torch would take it to be there already, and its memory would never be given back."""
        target = kwargs.get("device", args[0] if args else None)
        if isinstance(target, str | torch.device) and str(target) == "meta" and is_on_card(tensor):
            tensor = torch.empty_like(tensor, device=_META)
        return stock_to(tensor, *args, **kwargs)

    Tensor.to = to

    def tensor(*args, pin_memory=False, **kwargs):
        return stock_tensor(*args, **kwargs)

    _device_constructors().add(tensor)
    torch.tensor = tensor
    torch._C._set_only_lift_cpu_tensors(True)  # or `torch.tensor` would go to the device past this mode
    torch._C._ensureCUDADeviceGuardSet()
    _config.meta_nonzero_assume_all_nonzero = True  # for indexing by a mask

    def run(thread):
        with OnPaper(card):
            stock_run(thread)

    threading.Thread.run = run
    return OnPaper(card)
