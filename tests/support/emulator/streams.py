"""Streams, events and graphs. Work runs as late as CUDA allows, and a graph's nodes in the most awkward order."""

import collections
import ctypes
import itertools
import threading
import weakref

import cupy

from .signatures import like

_handles = itertools.count(3)
BY_HANDLE = {}
EVENTS = weakref.WeakValueDictionary()


class _Thread(threading.local):
    stream = None  # CuPy's current one.


THREAD = _Thread()


class Stream:
    @like(cupy.cuda.Stream)
    def __init__(self, null=False, non_blocking=False):
        self.ptr = next(_handles)
        BY_HANDLE[self.ptr] = self
        self.queue = collections.deque()
        self.graph = None  # That it is capturing.
        self.frontier = set()  # The nodes of that graph which its next one follows.

    def __enter__(self):
        THREAD.stream = self
        return self

    def __exit__(self, *exception):
        THREAD.stream = None

    def submit(self, work):
        if self.graph is None:
            self.queue.append(work)
        else:
            self.graph.nodes.append((work, self.frontier))
            self.frontier = {len(self.graph.nodes) - 1}

    @like(cupy.cuda.Stream.synchronize)
    def synchronize(self):
        assert self.graph is None, "a capturing stream cannot be waited for"
        self.run_while(lambda: True)

    def run_while(self, condition):
        while self.queue and condition():
            self.queue.popleft()()

    @like(cupy.cuda.Stream.record)
    def record(self):
        event = Event(disable_timing=True)
        event.record(self)
        return event

    @like(cupy.cuda.Stream.wait_event)
    def wait_event(self, event):
        assert event.graph is not None and self.graph in (None, event.graph)
        self.graph, self.frontier = event.graph, self.frontier | event.frontier
        self.graph.streams.add(self)

    @like(cupy.cuda.Stream.begin_capture)
    def begin_capture(self):
        assert self.graph is None
        self.graph = Graph(self)

    @like(cupy.cuda.Stream.end_capture)
    def end_capture(self):
        graph = self.graph
        graph.instantiate(self.frontier)
        for stream in graph.streams:
            stream.graph, stream.frontier = None, set()
        return graph


class Event:
    @like(cupy.cuda.Event)
    def __init__(self, block=False, disable_timing=False):
        self.ptr = next(_handles)
        EVENTS[self.ptr] = self
        self.has_time, self.is_pending, self.stream, self.graph = not disable_timing, False, None, None

    @like(cupy.cuda.Event.record)
    def record(self, stream):
        self.stream, self.graph, self.frontier = stream, stream.graph, stream.frontier
        if stream.graph is None:
            self.is_pending = True
            stream.submit(lambda: vars(self).update(is_pending=False, time=next(_handles)))

    @like(cupy.cuda.Event.synchronize)
    def synchronize(self):
        if self.stream:
            self.stream.run_while(lambda: self.is_pending)


def get_elapsed_time(start_event, end_event):
    assert start_event.has_time and end_event.has_time
    return float(end_event.time - start_event.time)


class Graph:
    launches = 0

    def __init__(self, origin):
        self.nodes, self.streams, self.order = [], {origin}, []

    def instantiate(self, last):
        """Each node runs once it may, latest first, so one that lacks a dependency overtakes it."""
        followed = set(last).union(*(needs for _, needs in self.nodes))
        assert len(followed) == len(self.nodes), "a branch has not joined the stream that began the capture"
        left = dict(enumerate(needs for _, needs in self.nodes))
        while left:
            self.order.append(next(node for node in reversed(left) if left.keys().isdisjoint(left[node])))
            del left[self.order[-1]]

    @like(cupy.cuda.Graph.launch)
    def launch(self, stream):
        Graph.launches += 1
        for node in self.order:
            stream.submit(self.nodes[node][0])


def stream_wait_event(stream, event, flags=0):
    """Handle 1 is CUDA's default stream, on which the host stands in for other libraries."""
    wait = EVENTS[event].synchronize
    wait() if stream == 1 else BY_HANDLE[stream].submit(wait)


def memcpy_async(dst, src, size, kind, stream):
    assert BY_HANDLE[stream].graph is None
    BY_HANDLE[stream].submit(lambda: ctypes.memmove(dst, src, size))


def memset_async(ptr, value, size, stream):
    BY_HANDLE[stream].submit(lambda: ctypes.memset(ptr, value, size))
