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

from steerlet.calibration import anchor
from steerlet.models import devices

NAME = "sim"
aten = torch.ops.aten
_AS_IF_ON_HOST = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_MOVE_MEMORY = (aten.copy_, aten.empty, aten.empty_strided)
_set_storage = aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_HOST = torch.device("cpu")
_SEQUENCES = (list, tuple)
_thread = threading.local()
_registered = []  # A library's kernels go when it does.


def is_simulated(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_meta


def host_view(tensor):
    """A CPU tensor on the same memory."""
    return _host_view(tensor) if is_simulated(tensor) else tensor


def _host_view(tensor):
    memory = tensor.untyped_storage().memory
    return torch.empty(0, dtype=tensor.dtype).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _storage_over(memory):
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), torch.device(NAME, 0), memory.nbytes())
    storage.memory = memory
    return storage


def _device_view(host, into=None):
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if into is None else into
    storage = _storage_over(host.untyped_storage())
    _set_storage(_AS_IF_ON_HOST, tensor, storage, host.storage_offset(), host.shape, host.stride())
    return tensor


class _HostKernel:
    """An operator's kernel, which runs the CPU's own on views of the operands.

    A test here spends half of its time in it, so all that the operator's schema tells is worked out beforehand.
    """

    def __init__(self, operator):
        packet = operator.overloadpacket
        self.operator = operator
        self.name = packet.__name__
        self.moves_memory = packet in _MOVE_MEMORY
        self.takes_host_indices = packet in _TAKE_HOST_INDICES
        self.is_mutable = operator._schema.is_mutable
        #: The places of tensors that Python's dispatcher may have unwrapped to numbers
        self.unwrapped = []
        if not torch._C._should_allow_numbers_as_tensors(self.name):
            arguments = operator._schema.arguments
            self.unwrapped = [place for place, argument in enumerate(arguments) if str(argument.type) == "Tensor"]

    def _lowered(self, value, views, on_host):
        """The operand for the CPU. Each simulated tensor is added to `views` with its view, and others to `on_host`."""
        if isinstance(value, torch.Tensor):
            if not is_simulated(value):
                on_host.append(value)
                return value
            view = _host_view(value)
            views.append((value, view))
            return view
        if isinstance(value, _SEQUENCES):
            return type(value)([self._lowered(item, views, on_host) for item in value])
        return _HOST if type(value) is torch.device else value

    def _lifted(self, result, views):
        if isinstance(result, torch.Tensor):
            for tensor, view in views:
                if view is result:
                    return tensor
            return result if self.name == "copy_" else _device_view(result)
        if isinstance(result, _SEQUENCES):
            return type(result)([self._lifted(item, views) for item in result])
        return result

    def _refuse_misuse(self, args, on_host):
        # Autograd's threads select their devices themselves.
        if not getattr(_thread, "has_device", False) and torch._C._current_graph_task_id() == -1:
            thread = threading.current_thread().name
            raise RuntimeError(f"{self.operator} ran in {thread}, which never selected its device")
        for tensor in on_host:
            if tensor.ndim or (self.is_mutable and tensor is args[0]):
                shape = list(tensor.shape)
                raise RuntimeError(f"{self.operator} mixes devices: an operand of shape {shape} is on the CPU")

    def _run(self, args, kwargs):
        views = []
        on_host = []
        lowered = []
        for place, value in enumerate(args):
            may_be_on_host = place == 1 and self.takes_host_indices
            lowered.append(self._lowered(value, views, [] if may_be_on_host else on_host))
        named = {name: self._lowered(value, views, on_host) for name, value in kwargs.items()}
        if not self.moves_memory:
            self._refuse_misuse(args, on_host)
        for place in self.unwrapped:
            if place < len(lowered) and isinstance(lowered[place], (int, float)):
                lowered[place] = torch.tensor(lowered[place])
        if self.name == "histc":  # A GPU's takes integers too.
            return _device_view(self.operator(lowered[0].float(), *lowered[1:], **named).to(lowered[0].dtype))
        results = self.operator._op(*lowered, **named)
        if self.is_mutable:
            for tensor, view in views:
                if tensor.shape != view.shape or tensor.stride() != view.stride():  # The operator resized it.
                    _device_view(view, into=tensor)
        return self._lifted(results, views)

    def __call__(self, *args, **kwargs):
        had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return self._run(args, kwargs)
        finally:
            torch._C._set_grad_enabled(had_grad)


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

            library.impl(
                name, as_view if operator.is_view or packet == "set_" else _HostKernel(operator), "PrivateUse1"
            )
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
    # Decoding is slow here, and a long reply makes no operator that a short one does not.
    assert anchor._REPLY_TOKENS > 4
    anchor._REPLY_TOKENS = 4
    devices.has_bf16 = lambda device: device.type == NAME
