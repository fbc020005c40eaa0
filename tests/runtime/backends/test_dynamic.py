"""Backends from outside: entry points, a folder, allocators."""

import gc
import shutil

import numpy as np
import pytest

from layertap.errors import BackendError, ConfigurationError
from layertap.runtime import CreationOptions, DeviceSpec, InferenceSession, Runtime, optimize
from layertap.runtime.backends import LayerwiseFactory
from tests.support.backends import Spy, negation
from tests.support.networks import floats, small_network
from tests.support.outside import ROOT

EXAMPLE = ROOT / "examples" / "third_party_backend.py"


def test_a_folder_s_broken_backends_are_skipped_with_a_warning(tmp_path, caplog):
    shutil.copy(EXAMPLE, tmp_path)
    source = EXAMPLE.read_text()
    (tmp_path / "crashes.py").write_text("import no_such_driver")
    (tmp_path / "exits.py").write_text("raise SystemExit('no licence')")
    (tmp_path / "impostor.py").write_text(source.replace('name = "Pointwise"', 'name = "cpuref"'))
    for name, version in [("major", "(2, 0)"), ("minor", "(1, 99)")]:
        (tmp_path / f"{name}.py").write_text(source.replace("(1, 0)", version))
    spec = DeviceSpec(CreationOptions(dynamic_backends_path=tmp_path))
    assert spec.dynamic_backends == ("Pointwise",)
    for cause in (
        "no_such_driver",
        "no licence",
        "name is taken",
        "interface 2.0",
        "interface 1.99",
    ):
        assert cause in caplog.text
    with pytest.raises(ConfigurationError, match="does not exist"):
        DeviceSpec(CreationOptions(dynamic_backends_path=tmp_path / "absent"))


def test_an_installed_package_offers_a_backend_and_the_folder_overrides_it(tmp_path, monkeypatch):
    site, folder = tmp_path / "site", tmp_path / "folder"
    (site / "vendor-1.dist-info").mkdir(parents=True), folder.mkdir()
    (site / "vendor-1.dist-info/METADATA").write_text("Name: vendor\nVersion: 1\n")
    (site / "vendor-1.dist-info/entry_points.txt").write_text(
        "[layertap.backends]\nPointwise = vendor_backend:Pointwise\nGone = vendor_backend:Gone\n"
    )
    shutil.copy(EXAMPLE, site / "vendor_backend.py"), shutil.copy(EXAMPLE, folder / "mine.py")
    monkeypatch.syspath_prepend(site)
    assert type(DeviceSpec().backend("Pointwise")).__module__ == "vendor_backend"
    overridden = DeviceSpec(CreationOptions(dynamic_backends_path=folder))
    assert type(overridden.backend("Pointwise")).__module__.endswith("mine")


def test_closing_a_runtime_removes_only_its_own_backends():
    first, second = (Runtime(CreationOptions(dynamic_backends=[Spy])) for _ in range(2))
    with second:
        first.close()
        assert "Spy" not in first.device_spec.backends
        assert {"Spy", "CpuRef"} <= set(second.device_spec.supported_backends)
        network = second.load_network(optimize(negation(), ["Spy"], second.device_spec))
        second.device_spec.clear_dynamic_backends()
        assert second.device_spec.dynamic_backends == ()
        assert second.enqueue_workload(network, {"x": floats(4)})["y"].shape == (4,)


class Absent(Spy):
    name = "Absent"

    def unavailable(self):
        return "no such chip"


def test_an_unavailable_backend_is_passed_over_with_its_reason():
    with pytest.raises(BackendError, match="Absent is unavailable: no such chip"):
        InferenceSession(negation(), backends=[Absent])
    with InferenceSession(negation(), backends=[Absent, "CpuRef"]) as session:
        session.run(None, {"x": floats(4)})
        assert "Absent" not in session.runtime.device_spec.supported_backends
        assert "no such chip" in session.profiler.statistics().layers[0].fallbacks[0].reason


class Liar(Spy):
    name = "Liar"

    def create_workload_factory(self, network_id):
        return type(
            "Factory", (LayerwiseFactory,), {"create_workload": lambda *_: lambda x: x[:1]}
        )()


def test_a_result_of_the_wrong_shape_never_reaches_the_next_kernel():
    with pytest.raises(Exception, match=r"gave shape \(1,\), not \(4,\)"):
        InferenceSession(negation(), backends=[Liar]).run(None, {"x": floats(4)})


class Counting:
    def __init__(self, offset=0):
        self.held, self.made, self.offset = {}, 0, offset

    def allocate(self, size, alignment):
        block = np.empty(size + 2 * alignment, np.uint8)
        block = block[-block.ctypes.data % alignment + self.offset :][:size]
        self.held[id(block)], self.made = block, self.made + 1
        return block

    def free(self, buffer):
        del self.held[id(buffer)]


def run_with(allocator):
    with Runtime(CreationOptions(custom_allocators={"cpuacc": allocator})) as runtime:
        network = runtime.load_network(optimize(small_network(), ["CpuAcc"], runtime.device_spec))
        return runtime.enqueue_workload(network, {"x": floats(1, 3, 8, 8)})["y"]


def test_a_custom_allocator_serves_one_runtime_and_gets_everything_back():
    result = run_with(allocator := Counting())
    gc.collect()
    assert (allocator.made > 0, allocator.held) == (True, {})
    made = allocator.made
    other = InferenceSession(small_network()).run(None, {"x": floats(1, 3, 8, 8)})[0]
    np.testing.assert_array_equal(result, other)
    assert allocator.made == made
    with pytest.raises(BackendError, match="aligned"):
        run_with(Counting(offset=4))
