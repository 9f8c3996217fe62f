"""A CUDA graph for the CPU: it records torch's operations and kvops' launches once, and replays only those.

As on a GPU, a capture changes nothing that existed before it and cannot read a value on the host, and a
replay has every address and Python value as they were. It also fails if it would read memory that was freed.
On the torch back end a cache's operation stands for its kernel, and finds the cache by its descriptor.
"""

import contextvars
import gc
import threading
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from kvops import devices, kernels, torch_internals
from kvops.cache import attend, tokens
from kvops.cache import operators as dense_operators
from kvops.cache.access import storage_of
from kvops.cache.history import History
from kvops.cache.kv_cache import KVCache
from kvops.formats.descriptor import LENGTHS, ring_slots
from kvops.graphs import capture
from kvops.hf.layers import experts
from kvops.hf.runner import runner
from kvops.ops import handles
from kvops.ops.layers import reference
from kvops.paged import attend as paged_attention
from kvops.paged import layers
from kvops.paged import operators as paged_operators
from kvops.paged.four_bits import rounding
from kvops.paged.state import State

active = contextvars.ContextVar("active", default=None)
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def extent_of(x):
    return x.untyped_storage().data_ptr(), x.untyped_storage().nbytes()


class Address:
    """Where a tensor lay. It does not keep the memory."""

    def __init__(self, x):
        self.storage, self.dtype = weakref.ref(x.untyped_storage()), x.dtype
        self.layout = x.storage_offset(), x.shape, x.stride()
        self.extent = extent_of(x)

    def tensor(self):
        if self.storage() is None:  # a new weight may have got a freed one's address, and a GPU would read it
            weights = [x for x in gc.get_objects() if type(x) is torch.nn.Parameter and not x.is_meta]
            heir = next((x for x in weights if extent_of(x) == self.extent), None)
            assert heir is not None, "the graph reads memory that was freed"
            self.storage = weakref.ref(heir.untyped_storage())
        return torch.empty(0, dtype=self.dtype).set_(self.storage(), *self.layout)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.nodes, self.pool = [], {}
        self.on_host = set()  # what comes of `torch.tensor(...)` alone, which a GPU would not hold either

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        with self:  # a graph holds what these are made of
            if operation.namespace == "kvops":
                return operation.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if operation.is_view:
            if operation is torch.ops.aten.lift_fresh.default:  # `torch.tensor(...)`
                self.pool[id(args[0].untyped_storage())] = args[0].untyped_storage()
                self.on_host.add(id(args[0].untyped_storage()))
            return operation(*args, **kwargs)
        indexes_by_number = operation is torch.ops.aten.index.Tensor and all(
            x is None or x.dtype != torch.bool for x in args[1]
        )
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        on_host = given and given <= self.on_host
        if READS_VALUES & set(operation.tags) and not (indexes_by_number or on_host):
            raise RuntimeError(f"{operation} is not permitted when the stream is capturing")

        recorded = tree_map_only(torch.Tensor, Address, (args, kwargs))
        if operation._schema.is_mutable:
            self.nodes.append(lambda: self.run(operation, recorded))
            return kwargs.get("out", args[0])
        result = operation(*args, **kwargs)
        outputs = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if any(id(x.untyped_storage()) not in given for x in outputs):
            self.pool |= {id(x.untyped_storage()): x.untyped_storage() for x in outputs}
            self.on_host |= {id(x.untyped_storage()) for x in outputs if on_host}
            if "empty" in operation.__name__:
                result.zero_()  # later operations run on it for their shapes, and may take it for indices
            else:
                targets = list(map(Address, outputs))
                self.nodes.append(lambda: self.run(operation, recorded, targets))
        return result

    def run(self, operation, recorded, targets=()):
        args, kwargs = tree_map_only(Address, Address.tensor, recorded)
        results = [x for x in tree_leaves(operation(*args, **kwargs)) if isinstance(x, torch.Tensor)]
        for target, x in zip(targets, results, strict=False):
            target.tensor().copy_(x)

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for node in self.nodes:
                node()


def record(fn, device):
    graph = Graph()
    token = active.set(graph)
    try:
        with torch.random.fork_rng([]), capture.without_autocast_cache(device), graph:
            result = fn()
    finally:
        active.reset(token)
    return capture.Captured(result, graph.replay, threading.Lock())


def on_the_host(function):
    """For one that works on CPU tensors with a GPU too, where no capture sees it."""

    def unrecorded(*args, **kwargs):
        with _disable_current_modes():
            return function(*args, **kwargs)

    return unrecorded


def as_one_launch(function, rebind):
    """Under capture, `function` is one node. `rebind(*args)` returns what gives each replay its arguments."""

    def recorded(*args):
        if (graph := active.get()) is None:
            return function(*args)
        with _disable_current_modes():
            arguments, shape, dtype = rebind(*args)
            if shape is None:
                return graph.nodes.append(lambda: function(*arguments()))
            result = torch.zeros(shape, dtype=dtype)
        graph.pool[id(result.untyped_storage())], target = result.untyped_storage(), Address(result)
        graph.nodes.append(lambda: target.tensor().copy_(function(*arguments())))
        return result

    return recorded


def later(*values):
    addresses = tree_map_only(torch.Tensor, Address, values)
    return lambda: tree_map_only(Address, Address.tensor, addresses)


def described_at(address):
    """The storage that has this descriptor now, and its length as the device knows it."""
    storages = [storage_of(x) for x in list(handles._caches.values()) if isinstance(x, KVCache)]
    (storage,) = [x for x in storages if x is not None and x.address == address]
    return storage, int(storage.descriptor[LENGTHS])


def dense_append(storage, position, k, v):
    address, count, rest = storage.address, k.shape[2], later(k, v)

    def arguments():
        storage, length = described_at(address)
        assert storage.capacity >= min(length + count, ring_slots(storage.format.window, count))
        return storage, length, *rest()

    return arguments, None, None


def dense_attend(storage, length, q, *others):
    address, masked, rest = storage.address, storage.mask is not None, later(q, *others)

    def arguments():
        storage, length = described_at(address)
        assert masked == (storage.mask is not None)
        return storage, length, *rest()

    return arguments, (*q.shape[:3], storage.format.codecs[0 if others[-1] else 1].dim), q.dtype


def step_at(address):
    """The paged layer that has this descriptor, the step that is open, and the layer's table."""
    states = [x for x in list(handles._caches.values()) if isinstance(x, State)]
    ((state, i),) = [
        (x, i) for x in states for i, layer in enumerate(x.layers) if layer.descriptor == address
    ]
    return state.layers[i], state.step, state.table_of[i]


def with_metadata(layer, *others):
    address, rest = layer.descriptor, later(*others)

    def arguments():
        layer, step, table = step_at(address)
        return layer, step.metadata[table], *rest()

    return arguments


def paged_append(layer, metadata, k, v):
    return with_metadata(layer, k, v), None, None


def paged_positions(layer, metadata, device):
    return with_metadata(layer, device), (metadata.tokens,), torch.int64


def paged_attend(step, layer, table, q, sinks, options):
    address, rest = layer.descriptor, later(q, sinks)

    def arguments():
        layer, step, table = step_at(address)
        return step, layer, table, *rest(), options

    return arguments, (q.shape[2], q.shape[1], layer.format.codecs[0 if options.latent else 1].dim), q.dtype


def paged_round(exact, rounded, moves):
    address, pools = exact.layers[0].descriptor, (weakref.proxy(exact), weakref.proxy(rounded))
    return lambda: (*pools, step_at(address)[1].rounding), None, None


def paged_advance(layer, pieces, operation):
    result = operation.result()
    return with_metadata(layer, operation), result.shape, result.dtype


def routed_product(x, weight, bias, routes):
    return later(x, weight, bias, routes), (len(routes) - 2 * len(weight), weight.shape[2]), x.dtype


def install_on_torch(monkeypatch):
    """After `install`: from now on `graphed` captures on the torch back end, which is far quicker."""
    monkeypatch.setattr(capture, "supported", lambda device: device.type == "cpu")
    monkeypatch.setattr(experts, "backend", lambda device: "triton")
    for owner, name, rebind in (
        (tokens, "append_with_torch", dense_append),
        (attend, "attend_with_torch", dense_attend),
        (layers, "append_with_torch", paged_append),
        (paged_attention, "attend_with_torch", paged_attend),
        (rounding, "round_with_torch", paged_round),
        (layers, "positions", paged_positions),
        (layers, "advance", paged_advance),
        (reference, "multiply_routed", routed_product),
    ):
        monkeypatch.setattr(owner, name, as_one_launch(getattr(owner, name), rebind))


def install(monkeypatch):
    """From now on `graphed` captures wherever the interpreter runs the kernels."""
    launch, modes = kernels.launch.Launch.__call__, torch_internals._dispatch_modes

    def launch_or_record(self, *leading):
        if (graph := active.get()) is None:
            return launch(self, *leading)
        graph.nodes.append(lambda: launch(self, *leading))

    def capturing(*args):
        return active.get() is not None

    monkeypatch.setattr(capture, "supported", lambda device: devices.backend(device) == "interpreter")
    monkeypatch.setattr(capture, "capture", record)
    monkeypatch.setattr(kernels.launch.Launch, "__call__", launch_or_record)
    monkeypatch.setattr(torch_internals, "_dispatch_modes", lambda: modes() and not capturing())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", capturing)  # transformers asks
    for owner, name in (
        (dense_operators, "cache_of"),
        (paged_operators, "cache_of"),
        (runner, "adapted_methods"),
    ):
        monkeypatch.setattr(owner, name, on_the_host(getattr(owner, name)))
    monkeypatch.setattr(History, "capturing", capturing)
    monkeypatch.setattr(State, "capturing", capturing)
