"""Which calls run, with a stand-in for the driver's graphs. test_shortcuts.py of `emit` uses a real one."""

from types import SimpleNamespace

from cuda.bindings import driver as cu

from tests.support.fake_cuda import FakeDriver
from trainer_runtime.devices.cuda.shortcuts import BoundShortcuts
from trainer_runtime.program import Compute, Shortcut, Zero
from trainer_runtime.tensor import Tensor


def test_only_the_shortest_sufficient_calls_run_with_a_graph_or_without(monkeypatch):
    driver, queued, disabled, capturing = FakeDriver(monkeypatch), ["earlier work"], set(), False
    statuses = cu.CUstreamCaptureStatus

    def capture_info(stream):
        status = (
            statuses.CU_STREAM_CAPTURE_STATUS_ACTIVE if capturing else statuses.CU_STREAM_CAPTURE_STATUS_NONE
        )
        return status, 0, None, [len(queued) - 1], [None], 1

    driver.replace("cuStreamGetCaptureInfo", capture_info)
    driver.replace("cuGraphNodeGetDependencies", lambda node, count=0: ([node - 1][:count], [None], 1))
    driver.replace(
        "cuGraphNodeSetEnabled", lambda _, node, on: (disabled.discard if on else disabled.add)(node)
    )
    clusters = {}
    kinds = dict.fromkeys("a|", cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET)
    driver.replace(
        "cuGraphNodeGetType",
        lambda node: (kinds.get(queued[node], cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL),),
    )
    driver.replace("cuGraphKernelNodeGetParams", lambda node: (SimpleNamespace(func=queued[node]),))
    driver.replace("cuFuncGetAttribute", lambda _, function: (2 if function == "c" else 0,))
    driver.replace(
        "cuGraphKernelNodeSetAttribute",
        lambda node, _, value: clusters.update({queued[node]: value.clusterDim.x}),
    )
    binder = SimpleNamespace(
        bind=lambda work: lambda stream: queued.append("|" if type(work) is Zero else work)
    )
    scratch = Tensor("device", 0, "u8", (64,), 64)
    shortcuts = Shortcut(128, ("a", "b")), Shortcut(256, ("c",))
    bound = BoundShortcuts(Compute("compute", "", "", {}, (), (), (scratch,), ("d", "e"), shortcuts), binder)
    cases = [(0, "ab"), (257, "de"), (128, "ab"), (129, "c"), (256, "c"), (1000, "de")]
    for targets, calls in cases:
        del queued[1:]
        bound.choose(targets)
        bound(None)
        assert queued == ["earlier work", *calls]

    del queued[1:]
    capturing = True
    bound(None)
    bound.attach("executable")
    assert clusters == {"c": 2}
    assert queued[1:] == [*"|ab|c|de|"]
    for targets, calls in cases:
        bound.choose(targets)
        enabled = [work for node, work in enumerate(queued) if node not in disabled]
        assert enabled[1:] == [it for it in queued[1:] if it in f"a|{calls}"], "a memset is never disabled"
