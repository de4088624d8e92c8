"""Sends what a program asks of CUDA to another device."""

import functools
import inspect
import sys
import threading
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_BEFORE_CUDA = 15  # among PyTorch's ways to place a checkpoint's tensors
_WIDE = torch.float32
_TYPED = {
    "FloatTensor": torch.float32,
    "HalfTensor": torch.float16,
    "IntTensor": torch.int32,
    "LongTensor": torch.int64,
    "BoolTensor": torch.bool,
    "ByteTensor": torch.uint8,
}

_target = ""


def _moved(device: Any) -> Any:
    """A bare number means a CUDA device too."""
    name = device.type if isinstance(device, torch.device) else device
    is_cuda = type(name) is int or (isinstance(name, str) and name.partition(":")[0] == "cuda")
    return _target if is_cuda else device


class _Redirection(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _moved(kwargs["device"])}
        if function is torch.Tensor.to and len(args) > 1:
            args = args[0], _moved(args[1]), *args[2:]
        elif function is torch.Tensor.cuda:
            return args[0].to(_target, memory_format=kwargs.get("memory_format"))
        elif function is torch.Tensor.pin_memory:
            return args[0]
        elif function is torch.device and args and _moved(args[0]) is not args[0]:
            args = (_target,)
        elif getattr(function, "__name__", "") == "_parse_to" and args:  # which Module.to calls
            args = _moved(args[0]), *args[1:]
        return function(*args, **kwargs)


def _enter_on_new_threads() -> None:
    """A mode is one thread's, and a profiler's hook is the public way onto each new thread."""
    earlier = threading.getprofile()

    def enter(*_: Any) -> None:
        sys.setprofile(earlier)
        _Redirection().__enter__()

    threading.setprofile(enter)


def _move_argument(kind: type, name: str) -> None:
    construct = vars(kind)["__init__"]
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def moving(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        bound.arguments[name] = _moved(bound.arguments[name])
        construct(*bound.args, **bound.kwargs)

    kind.__init__ = moving  # type: ignore[misc]


def _autocast_to_float32() -> None:
    """The CPU's autocast leaves sums, softmax and norms in half precision, unlike CUDA's."""
    construct = torch.autocast.__init__

    @functools.wraps(construct)
    def widening(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        # A checkpointed block asks for the CPU and for float32 when it runs again.
        is_again = device_type == "cpu" and (dtype or torch.get_autocast_dtype("cpu")) is _WIDE
        is_wide = _target == "cpu" and (device_type == "cuda" or is_again)
        construct(self, _moved(device_type), torch.bfloat16 if is_wide else dtype, *args, **kwargs)
        if is_wide:
            self.fast_dtype = _WIDE  # which the constructor would refuse

    torch.autocast.__init__ = widening


def _for_target(decorator: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(decorator)
    def moving(*args: Any, device_type: str, **kwargs: Any) -> Any:
        return decorator(*args, device_type=_moved(device_type), **kwargs)

    return moving


def _restored(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    return storage if _target == "cpu" else storage.mps()


def _typed(dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    return lambda *given, device=None: torch.empty(0, dtype=dtype).new(*given).to(_target)


def _synchronize(device: Any = None) -> None:
    if _target == "mps":
        torch.mps.synchronize()


def check(target: str | None) -> None:
    if target not in (None, "cpu", "mps"):
        raise ValueError(f"cuda must be 'cpu' or 'mps', got {target!r}")
    if target == "mps" and not torch.backends.mps.is_available():
        raise ValueError("this PyTorch has no MPS device; choose 'cpu'")
    if target == "mps" and torch.__version__ < "2.12":
        raise ValueError(f"MPS needs PyTorch 2.12 or later, and this is {torch.__version__}")


def redirect(target: str) -> None:
    """``torch.cuda.is_available()`` stays False, since PyTorch itself acts on it."""
    global _target
    is_first, _target = not _target, target
    if not is_first:
        return
    _Redirection().__enter__()
    _enter_on_new_threads()
    torch.serialization.register_package(_BEFORE_CUDA, lambda storage: None, _restored)
    _autocast_to_float32()
    torch.amp.custom_fwd = _for_target(torch.amp.custom_fwd)
    torch.amp.custom_bwd = _for_target(torch.amp.custom_bwd)
    _move_argument(torch.amp.GradScaler, "device")
    for name, dtype in _TYPED.items():
        setattr(torch.cuda, name, _typed(dtype))
    torch.cuda.synchronize = _synchronize
    torch.cuda.current_device = lambda: 0
    torch.cuda.set_device = torch.cuda.reset_peak_memory_stats = lambda device=None: None
    torch.cuda.device = lambda device: nullcontext()
