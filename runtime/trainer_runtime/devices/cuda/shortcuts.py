"""Runs a computation's shortest sufficient calls, also within a CUDA graph.

The graph holds the calls of every shortcut, one after another, and all but one's kernels are disabled.
"""

from __future__ import annotations

from bisect import bisect_left
from typing import Any

from trainer_runtime.devices.cuda.binding import Binder
from trainer_runtime.devices.cuda.driver import BoundCall, Stream, call, cu, in_sequence
from trainer_runtime.program import Compute, Gemm, Zero

_FENCE_ELEMENTS = 16
_KERNEL, _MEMSET = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL, cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET


class BoundShortcuts:
    def __init__(self, compute: Compute, binder: Binder) -> None:
        self._limits = [shortcut.most_targets for shortcut in compute.shortcuts]
        forms = [*(shortcut.calls for shortcut in compute.shortcuts), compute.calls]
        self._forms = [in_sequence([binder.bind(work) for work in calls]) for calls in forms]
        self._chosen = len(forms) - 1
        self._kernels_are_ours = not isinstance(compute.calls[0], Gemm)
        # A memset that always runs stands on each side of a matmul's forms. cuBLASLt may let a kernel wait
        # for only the one before it, which may be disabled. And a disabled last node can fault driver 580.
        fence = [Zero(scratch.leading(_FENCE_ELEMENTS)) for scratch in compute.workspace[:1]]
        self._fence = in_sequence([binder.bind(work) for work in fence])
        self._nodes: list[list[Any]] = []  # of each form, once it is captured
        self._executable: Any = None

    def __call__(self, stream: Stream) -> None:
        if _last_nodes(stream) is None:
            self._forms[self._chosen](stream)
            return
        self._fence(stream)
        for form in self._forms:
            # A form's memsets always run too, which harms nothing, since they clear only its workspace.
            nodes = [node for node in _capture(form, stream) if _kind(node) != _MEMSET]
            self._nodes.append(nodes)
            self._fence(stream)
            if self._kernels_are_ours:
                for node in nodes:
                    _state_cluster_size(node)

    def attach(self, executable: Any) -> None:
        """Takes the instance of the graph that captured this."""
        self._executable = executable
        for index in range(len(self._forms)):
            self._enable(index, index == self._chosen)

    def choose(self, targets: int) -> None:
        """Holds for what is queued from now on, for a row with so many targets."""
        chosen = bisect_left(self._limits, targets)
        if chosen != self._chosen and self._executable is not None:
            self._enable(self._chosen, False)
            self._enable(chosen, True)
        self._chosen = chosen

    def _enable(self, index: int, enabled: bool) -> None:
        for node in self._nodes[index]:
            call(cu.cuGraphNodeSetEnabled, self._executable, node, int(enabled))


def _capture(step: BoundCall, stream: Stream) -> list[Any]:
    """Queues the step on a stream that is being captured, and returns the nodes that it became."""
    earlier = _last_nodes(stream) or []
    step(stream)
    return _nodes_between(earlier, _last_nodes(stream) or [])


def _kind(node: Any) -> cu.CUgraphNodeType:
    return call(cu.cuGraphNodeGetType, node)


def _last_nodes(stream: Stream) -> list[Any] | None:
    """The nodes that the stream's next work would follow, or None if it is not being captured."""
    status, _, _, nodes, *_ = call(cu.cuStreamGetCaptureInfo, stream)
    return list(nodes) if status == cu.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE else None


def _nodes_between(earlier: list[Any], last: list[Any]) -> list[Any]:
    seen, found, waiting = set(map(int, earlier)), [], list(last)
    while waiting:
        node = waiting.pop()
        if int(node) not in seen:
            seen.add(int(node))
            found.append(node)
            if count := call(cu.cuGraphNodeGetDependencies, node)[-1]:
                waiting += call(cu.cuGraphNodeGetDependencies, node, count)[0]
    return found


def _state_cluster_size(node: Any) -> None:
    """Copies a cluster size that is compiled into a kernel onto its node, as cuBLASLt's launches have it."""
    if _kind(node) != _KERNEL:
        return
    required = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH
    parameters = call(cu.cuGraphKernelNodeGetParams, node)
    if width := call(cu.cuFuncGetAttribute, required, parameters.func):
        value = cu.CUkernelNodeAttrValue()
        value.clusterDim.x, value.clusterDim.y, value.clusterDim.z = width, 1, 1
        attribute = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        call(cu.cuGraphKernelNodeSetAttribute, node, attribute, value)
