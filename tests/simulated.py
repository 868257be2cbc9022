"""A second device, "sim:0", whose tensors lie in host memory. It is as strict as a GPU is, and in one way stricter.

- An operator refuses operands on two devices. As on CUDA, host scalars and host indices are let through.
- A collective refuses host tensors, as NCCL does.
- A thread must select the device before it computes there. On CUDA it would work on card 0, in silence.

`install` cannot be undone and uses torch's private calls, so it is for a process of its own. Lightning then takes
`--trainer.accelerator sim` with DDP, on any number of ranks. A frozen LM runs on it in bf16.
"""

import threading
from contextlib import contextmanager, nullcontext

import replayed
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

from steerlet.models import devices

NAME = "sim"
aten = torch.ops.aten
_AS_IF_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_MOVE_MEMORY = (aten.copy_, aten.empty, aten.empty_strided)
_thread = threading.local()
_registered = []  # A library's kernels go when it does.


def is_simulated(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def host_view(tensor):
    """A CPU tensor on the same memory."""
    if not is_simulated(tensor):
        return tensor
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().memory, *layout)


def _storage_over(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    return storage


def _device_view(host, into=None):
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    layout = (_storage_over(host.untyped_storage()), host.storage_offset(), host.shape, host.stride())
    aten.set_.source_Storage_storage_offset.redispatch(_AS_IF_ON_HOST, tensor, *layout)
    return tensor


def _mapped(function, value):
    """As `tree_map`, which would take a third of the time of a test here."""
    if isinstance(value, list | tuple):
        return type(value)([_mapped(function, item) for item in value])
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    return function(value)


def _refuse_misuse(operator, args, kwargs):
    if operator.overloadpacket in _MOVE_MEMORY:
        return
    is_autograds = torch._C._current_graph_task_id() != -1  # Its threads select their devices themselves.
    if not (getattr(_thread, "has_device", False) or is_autograds):
        raise RuntimeError(f"{operator} ran in {threading.current_thread().name}, which never selected its device")
    checked = [args[0], *args[2:]] if operator.overloadpacket in _TAKE_HOST_INDICES else args
    operands = []
    _mapped(operands.append, (checked, kwargs))
    for tensor in operands:
        is_on_host = isinstance(tensor, torch.Tensor) and not is_simulated(tensor)
        if is_on_host and (tensor.ndim or (operator._schema.is_mutable and tensor is args[0])):
            raise RuntimeError(f"{operator} mixes devices: an operand of shape {list(tensor.shape)} is on the CPU")


def _on_host(operator):
    """The kernel that runs the CPU's own on views of the operands."""
    name = operator.overloadpacket.__name__
    wants_tensor = [str(argument.type) == "Tensor" for argument in operator._schema.arguments]
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)

    def kernel(*args, **kwargs):
        _refuse_misuse(operator, args, kwargs)
        originals = {}

        def lower(value):
            if is_simulated(value):
                view = host_view(value)
                originals[id(view)] = (value, view)
                return view
            return torch.device("cpu") if isinstance(value, torch.device) else value

        def lift(result):
            if id(result) in originals:
                return originals[id(result)][0]
            return result if name == "copy_" or not isinstance(result, torch.Tensor) else _device_view(result)

        with torch._C._AutoDispatchBelowADInplaceOrView(), torch.no_grad():
            if not takes_numbers:  # Python's dispatcher has unwrapped them.
                pairs = zip(args, wants_tensor, strict=False)
                args = [torch.tensor(x) if is_tensor and isinstance(x, int | float) else x for x, is_tensor in pairs]
            lowered, named = _mapped(lower, (args, kwargs))
            if name == "histc":  # A GPU's takes integers too.
                return lift(operator(lowered[0].float(), *lowered[1:], **named).to(lowered[0].dtype))
            results = operator(*lowered, **named)
            for tensor, view in originals.values():
                if (tensor.shape, tensor.stride()) != (view.shape, view.stride()):  # The operator resized it.
                    _device_view(view, into=tensor)
            return _mapped(lift, results)

    return kernel


def _gru_cell(from_input, from_state, state, input_bias, state_bias):
    """Off the CPU, torch asks for this fused form."""
    (r, z, n), (hr, hz, hn) = (from_input + input_bias).chunk(3, 1), (from_state + state_bias).chunk(3, 1)
    return (n + (r + hr).sigmoid() * hn).tanh().lerp(state.to(n), (z + hz).sigmoid()), state


def _register_kernels():
    library, has_kernel = torch.library.Library("aten", "IMPL"), torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        if not qualified.startswith("aten::") or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        name = qualified.removeprefix("aten::")
        packet, _, overload = name.partition(".")
        if has_kernel(qualified, "CPU") or name in ("copy_", "convolution", "convolution_backward"):
            operator = getattr(getattr(aten, packet), overload or "default")

            def as_view(*args, operator=operator, **kwargs):
                return operator.redispatch(_AS_IF_ON_HOST, *args, **kwargs)

            library.impl(name, as_view if operator.is_view or packet == "set_" else _on_host(operator), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        library.impl("_has_compatible_shallow_copy_type", lambda *_: True, key)  # A module moves, and stays tied.
    _registered.append(library)


class _Runtime(backend_registration._DummyBackendModule):
    """What `torch.cuda` is to CUDA."""

    CUDAGraph, Stream, current_stream, stream = replayed.Graph, replayed.Stream, replayed.Stream, nullcontext
    Event = replayed.Stream

    def set_device(self, device):
        _thread.has_device = True

    @contextmanager
    def device(self, device):
        before, _thread.has_device = getattr(_thread, "has_device", False), True
        yield
        _thread.has_device = before

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)


class _Collectives(dist.ProcessGroup):
    """gloo, for the simulated device alone."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return NAME

    def setGroupName(self, name):
        self.named = name

    def getGroupName(self):
        return self.named

    _set_group_name, group_name = setGroupName, property(getGroupName)

    def _get_backend(self, device):
        return self.gloo

    def _run(self, name, *operands, options):
        if not all(map(is_simulated, tree_leaves(operands))):
            raise RuntimeError(f"{name} was given a CPU tensor, which NCCL would refuse")
        getattr(self.gloo, name)(*tree_map(host_view, operands), *options).wait()
        done = torch.futures.Future()
        done.set_result(operands[0] if operands else [])
        return _create_work_from_future(done)

    def allreduce(self, tensors, *options):
        return self._run("allreduce", tensors, options=options)

    def broadcast(self, tensors, *options):
        return self._run("broadcast", tensors, options=options)

    def allgather(self, outputs, tensors, *options):
        return self._run("allgather", outputs, tensors, options=options)

    def all_gather_single(self, output, tensor, *_):
        return self._run("allgather", [list(output.view(self.size(), -1))], [tensor.flatten()], options=())

    def allgather_into_tensor_coalesced(self, outputs, tensors, *_):
        return [self.all_gather_single(*pair) for pair in zip(outputs, tensors, strict=True)][-1]

    def reduce_scatter_single(self, output, tensor, options):
        done = self._run("allreduce", [total := tensor.clone()], options=())
        is_mean = options.reduceOp == dist.ReduceOp.AVG
        output.copy_(total.view(self.size(), -1)[self.rank()] / (self.size() if is_mean else 1))
        return done

    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    all_gather_single_coalesced = allgather_into_tensor_coalesced

    def gather(self, outputs, tensors, *options):
        return self._run("gather", outputs, tensors, options=options)

    def scatter(self, outputs, tensors, *options):
        return self._run("scatter", outputs, tensors, options=options)

    def alltoall(self, outputs, tensors, *options):
        return self._run("alltoall", outputs, tensors, options=options)

    def barrier(self, *_, **__):
        return self._run("barrier", options=())


def _register_accelerator():
    from lightning.pytorch.accelerators import AcceleratorRegistry, CPUAccelerator

    class Simulated(CPUAccelerator):
        def setup_device(self, device):
            torch.get_device_module(NAME).set_device(device)

        @staticmethod
        def get_parallel_devices(count):
            return [torch.device(NAME, 0)] * count

    AcceleratorRegistry.register(NAME, Simulated)
    # Lightning takes any device for CUDA where it builds DDP.
    torch.cuda.Stream, torch.cuda.stream = type("Stream", (), {}), nullcontext


def install():
    runtime = _Runtime()
    backend_registration._setup_privateuseone_for_python_backend(NAME, runtime)
    runtime.set_device(0)
    _register_kernels()
    torch.autograd.set_multithreading_enabled(False)
    clone = torch.UntypedStorage.clone  # deepcopy needs it, and the device has no allocator.
    torch.UntypedStorage.clone = lambda own: _storage_over(own.memory.clone()) if hasattr(own, "memory") else clone(own)
    resize = torch.UntypedStorage.resize_  # FSDP frees weights so. Here they turn to NaN, for any that reads them.
    torch.UntypedStorage.resize_ = lambda own, n: own.memory.fill_(255) if hasattr(own, "memory") else resize(own, n)
    dist.Backend.register_backend(NAME, _Collectives, devices=[NAME])
    dist.Backend.default_device_backend_map[NAME] = NAME
    dist.distributed_c10d._get_object_coll_device = lambda group=None: NAME
    _register_accelerator()
    devices.has_bf16 = lambda device: device.type == NAME
