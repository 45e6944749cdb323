"""`cupy.cuda`, as strict as CUDA allows.

Work waits in its stream until something needs it, so a missing wait gives a wrong result. Freed memory is spoilt in
the order of the stream that allocated it, as a pool would reuse it. A device address has the device's tag in its top
bits, so the host cannot read through it.
"""

import ctypes
import threading
from collections import deque
from itertools import count
from types import SimpleNamespace

DEVICES, CAPACITY = 2, 1 << 33
TAG, TAG_SHIFT = 0x5A00, 48
_libc = ctypes.CDLL(None)
_libc.posix_memalign.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)
_libc.free.argtypes = (ctypes.c_void_p,)
_handles, _queues = count(0x100, 0x100), {}
_running = threading.RLock()  # a kernel's fibers and shared memory are static


class _State(threading.local):
    def __init__(self):
        self.device, self.streams = 0, [[] for _ in range(DEVICES)]
        self.waits, self.pinned = 0, set()


state = _State()


def device_of(pointer):
    """None for a host address."""
    device = (pointer >> TAG_SHIFT) - TAG
    return device if 0 <= device < DEVICES else None


def untagged(pointer):
    return pointer & (1 << TAG_SHIFT) - 1


class _Queue:
    def __init__(self, device):
        self.device, self.work, self.done = device, deque(), 0

    def run_until(self, position):
        with _running:
            while self.done < position:
                self.done += 1
                self.work.popleft()()

    def end(self):
        with _running:
            return self.done + len(self.work)


def queue_of(handle):
    """Each device has a default stream of its own. Any other must be used on the device that made it."""
    if handle in (0, 1):
        return _queues.setdefault(-state.device, _Queue(state.device))
    assert _queues[handle].device == state.device, "the stream belongs to another device"
    return _queues[handle]


class Stream:
    def __init__(self, non_blocking=False, _ptr=None):
        self.ptr = next(_handles) if _ptr is None else _ptr
        if _ptr is None:
            _queues[self.ptr] = _Queue(state.device)

    @classmethod
    def from_external(cls, obj):
        version, handle = obj.__cuda_stream__()
        assert version == 0
        return cls(_ptr=handle)

    def __cuda_stream__(self):
        return 0, self.ptr

    def __enter__(self):
        state.streams[state.device].append(self)
        return self

    def __exit__(self, *error):
        assert state.streams[state.device].pop() is self

    def record(self):
        queue = queue_of(self.ptr)
        return queue, queue.end()

    def wait_event(self, event):
        queue_of(self.ptr).work.append(lambda: event[0].run_until(event[1]))

    def synchronize(self):
        state.waits += 1
        queue, end = self.record()
        queue.run_until(end)

    @property
    def done(self):
        return not queue_of(self.ptr).work


Stream.null = Stream(_ptr=0)


def get_current_stream(device_id=-1):
    return (state.streams[state.device if device_id == -1 else device_id] or [Stream.null])[-1]


class Device:
    def __init__(self, device=None):
        self.id = state.device if device is None else device

    def __enter__(self):
        assert 0 <= self.id < DEVICES
        self._previous, state.device = state.device, self.id
        return self

    def __exit__(self, *error):
        state.device = self._previous

    def synchronize(self):
        state.waits += 1
        for queue in list(_queues.values()):
            if queue.device == self.id:
                queue.run_until(queue.end())


class OutOfMemoryError(MemoryError):
    pass


class _Memory:
    def __init__(self, size):
        place = ctypes.c_void_p()
        assert _libc.posix_memalign(ctypes.byref(place), 256, size) == 0
        _spoil(place, size)
        self.ptr, self.size, self.device_id = place.value | TAG + state.device << TAG_SHIFT, size, state.device
        self._queue, self._release = queue_of(get_current_stream().ptr), _release(place, size)

    def __del__(self):
        self._queue.work.append(self._release)


def _spoil(place, size):
    """Only the start of a huge block, whose other pages then cost nothing."""
    ctypes.memset(place, 0xFF, min(size, 1 << 24))


def _release(place, size):
    return lambda: (_spoil(place, size), _libc.free(place))


def UnownedMemory(ptr, size, owner, device_id):
    return SimpleNamespace(ptr=ptr, size=size, owner=owner, device_id=device_id)


def MemoryPointer(mem, offset):
    return SimpleNamespace(ptr=mem.ptr + offset, mem=mem, device_id=mem.device_id)


def alloc(size):
    if size > CAPACITY:
        raise OutOfMemoryError(f"Out of memory allocating {size:,} bytes")
    return MemoryPointer(_Memory(size), 0)


def _copy(dst, src, size, kind, stream):
    assert kind == runtime.memcpyDefault
    is_staged = device_of(src) is None and src not in state.pinned
    source = ctypes.string_at(src, size) if is_staged else untagged(src)
    queue_of(stream).work.append(lambda: ctypes.memmove(untagged(dst), source, size))


def _fill(ptr, value, size, stream):
    assert device_of(ptr) == state.device
    queue_of(stream).work.append(lambda: ctypes.memset(untagged(ptr), value, size))


def _attributes(ptr):
    device = device_of(ptr)
    return SimpleNamespace(device=device, type=int(ptr in state.pinned) if device is None else 2)


runtime = SimpleNamespace(
    getDeviceCount=lambda: DEVICES,
    getDevice=lambda: state.device,
    getDeviceProperties=lambda device: {
        "name": b"an emulator",
        "multiProcessorCount": 1,
        "major": 8,
        "sharedMemPerMultiprocessor": 164 * 1024,
    },
    memcpyDefault=4,
    memcpyAsync=_copy,
    memsetAsync=_fill,
    pointerGetAttributes=_attributes,
)
