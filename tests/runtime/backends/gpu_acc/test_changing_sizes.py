"""One plan over symbols serves many sizes, and a decoder's cache grows on the device."""

from contextlib import nullcontext

import numpy as np
import pytest

from layertap.errors import LayertapError
from layertap.runtime import load_model
from tests.support import random_operators
from tests.support.changing_sizes import changed, plans_made
from tests.support.decoders import decoder, step_inputs
from tests.support.networks import assert_close, by_onnxruntime, floats, parsed
from tests.support.opencl import gpu_session, guard_pages, load
from tests.support.random_layers import Case


def run_all(gpu, model, feeds):
    """Checks each feed against onnxruntime, between guard pages too. Gives the plans it took."""
    guards = [guard_pages(True), guard_pages(False)] * (gpu.backend.device.kind == "cpu")
    for memory in (*guards, nullcontext()):
        with memory, plans_made() as plans:
            network = load(gpu.runtime, load_model(model))
            for feed in feeds:
                results = gpu.runtime.enqueue_workload(network, feed).values()
                assert_close(results, by_onnxruntime(model, feed))
            gpu.runtime.unload_network(network)
    return plans


def test_a_decoder_takes_any_prompt_and_any_cache(gpu):
    sizes = [(40, 0), (53, 0), (1, 2), (1, 31), (1, 32), (1, 33), (1, 700), (1, 5), (7, 9), (6, 3)]
    plans = run_all(gpu, decoder(), [step_inputs(*pair) for pair in sizes])
    assert len(plans) <= 4 and all(plan.sizes for plan in plans)


def test_images_of_any_size(gpu):
    model = parsed(
        """images (float[n,3,h,w] x) => (float[?,?,?,?] y, float[?,?,?,?] z) {
        c = Conv <pads = [1,1,1,1], strides = [2,2]> (x, w1)  r = Relu (c)
        d = Conv <group = 6, auto_pad = "SAME_UPPER"> (r, w2)  p = Pad (d, pads)
        m = MaxPool <kernel_shape = [2,2]> (p)  s = Slice (m, one, last, last)
        y = Concat <axis = 3> (m, s)  z = GlobalAveragePool (y)
    }""",
        18,
        w1=floats(6, 3, 3, 3), w2=floats(6, 1, 7, 7), pads=[0, 0, 1, 0, 0, 0, 0, 2],
        one=[1], last=[-1],
    )  # fmt: skip
    sizes = (2, 20, 21), (3, 19, 16), (2, 17, 30), (2, 24, 24), (4, 15, 15), (2, 20, 21)
    plans = run_all(gpu, model, [{"x": floats(n, 3, h, w)} for n, h, w in sizes])
    assert len(plans) <= 3 and all(plan.sizes for plan in plans)


def test_rows_of_any_length_and_results_that_follow_from_sizes(gpu):
    model = parsed(
        """rows (float[m,n] x) => (float[?,?] y, float[?,?] z, int64[?] places) {
        shape = Shape (x)  n = Gather (shape, one)  places = Range (zero, n, one)
        shift = Cast <to = 1> (places)  moved = Add (x, shift)  y = Softmax (moved)
        t = Transpose (x)  z = MatMul (x, t)
    }""",
        18,
        zero=0, one=1,
    )  # fmt: skip
    sizes = (9, 10), (12, 11), (8, 12), (7, 16), (1, 3), (0, 5), (9, 1), (9, 10)
    run_all(gpu, model, [{"x": floats(*shape)} for shape in sizes])


def test_lengths_share_a_plan_and_upload_no_part_of_a_table(gpu):
    model = parsed(
        """embed (float[n,8] x, float[n] mask) => (float[?,?] y, float[?] shift) {
        n = Shape <end = 1> (x)  places = Slice (all, zero, n)  rows = Gather (table, places)
        y = Add (x, rows)  shift = Sub (mask, one)
    }""",
        18,
        all=np.arange(64), table=floats(64, 8), zero=[0], one=np.float32(1),
    )  # fmt: skip
    feeds = [{"x": floats(n, 8), "mask": floats(n)} for n in (8, 9, 30, 64)]
    _at_load, plan = run_all(gpu, model, feeds)
    assert not plan.stages[0].stage._schedule.uploads


@pytest.mark.parametrize(("options", "share"), [({}, 1e-4), ({"float16": True}, 2e-2)])
def test_a_cache_grows_on_the_device_without_a_new_plan(options, share):
    model, feed = decoder(), step_inputs(1, 20)
    with gpu_session(model, **options) as session, plans_made() as plans:
        gpu = session.runtime.device_spec.backend("GpuAcc")
        cache = {name: gpu.to_device(feed[name]) for name in ("past_key", "past_value")}
        for past in range(20, 26):
            wanted, *presents = by_onnxruntime(model, feed)
            into = {name: gpu.empty(presents[0].shape) for name in ("present_key", "present_value")}
            moved = gpu.context.totals.bytes_from_device
            results = session.runtime.enqueue_workload(session.network_id, feed | cache, into)
            assert_close([results["logits"]], [wanted], share)
            assert gpu.context.totals.bytes_from_device - moved == wanted.nbytes
            feed = step_inputs(1, past + 1) | dict(zip(cache, presents, strict=True))
            cache = dict(zip(cache, into.values(), strict=True))
    assert not plans


def test_a_size_that_was_tuned_gets_its_own_choice(tmp_path):
    model = parsed(
        "dense (float[m,40] x) => (float[m,36] y) { y = MatMul (x, w) }", w=floats(40, 36)
    )
    with gpu_session(model, tuning_level="rapid", tuning_file=tmp_path / "t") as session:
        session.run(None, {"x": floats(24, 40)})
    with gpu_session(model, tuning_file=tmp_path / "t") as session, plans_made() as plans:
        counts = []
        for rows in (20, 25, 24, 23):
            session.run(None, {"x": floats(rows, 40)})
            counts.append(len(plans))
    assert counts == [1, 1, 2, 2]


def walk(gpu, family, seed, steps=5):
    """Takes a random layer through random sizes. Gives how many of them GpuAcc ran over symbols."""
    case, ran = Case(seed), 0
    case.special = False
    case.finish(family(case))
    case.free, valid = True, case.feed
    graph = load_model(case.model())
    guarded = guard_pages(seed % 2) if gpu.backend.device.kind == "cpu" else nullcontext()
    with guarded, plans_made() as plans:
        both = [load(gpu.runtime, graph, order) for order in (["GpuAcc", "CpuRef"], ["CpuRef"])]
        for _ in range(steps):
            try:
                wanted = list(gpu.runtime.enqueue_workload(both[1], case.feed).values())
            except LayertapError:
                case.feed = valid
                continue
            launches = gpu.backend.context.totals.launches
            results = gpu.runtime.enqueue_workload(both[0], case.feed).values()
            for result, one in zip(results, wanted, strict=True):
                slack = 1e-4 * np.abs(one[np.isfinite(one)].astype(float)).max(initial=0.1)
                np.testing.assert_allclose(result, one, 0, slack, strict=True)
            ran += gpu.backend.context.totals.launches > launches
            valid, case.feed = case.feed, changed(case.rng, case.feed, plans)
            if any(x.size > 50_000 for x in case.feed.values()):
                case.feed = valid
        for network in both:
            gpu.runtime.unload_network(network)
    on_device = (x for x in plans if any(stage.backend is gpu.backend for stage in x.stages))
    return ran * any(plan.sizes for plan in on_device)


@pytest.mark.parametrize(
    "family", ["convolution", "pool", "dense_layer", "matmul", "reduction", "movement"]
)
def test_random_layers_take_sizes_on_both_sides_of_their_guards(gpu, family):
    assert sum(walk(gpu, getattr(random_operators, family), seed) for seed in range(4))
