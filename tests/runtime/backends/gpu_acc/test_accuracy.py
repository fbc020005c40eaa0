"""Results that should be whole numbers are, although OpenCL lets built-in functions be off."""

from unittest import mock

import numpy as np
import pytest

from layertap.runtime.backends.gpu_acc import programs
from tests.support.opencl import Net, gpu_session, reporting

SLOPPY = {
    "rough = a / b;": "rough = a / b * (1.0f - 0x1p-23f);",
    "rough = sqrt(x);": "rough = sqrt(x) * (1.0f - 0x1p-23f);",
    "pow(a, b)": "(pow(a, b) * (1.0f - 0x1p-21f))",
}


@pytest.fixture(params=["as it is", "as wrong as OpenCL allows"])
def device(request):
    read = programs._read

    def sloppy(name):
        source = read(name)
        for exact, off in SLOPPY.items():
            source = source.replace(exact, off)
        return source

    if request.param == "as it is":
        yield
        return
    assert all(exact in read("prelude") + read("elementwise") for exact in SLOPPY)
    with reporting(rounds_correctly=False), mock.patch.object(programs, "_read", sloppy):
        yield


def test_quotients_roots_powers_and_means_are_exact(device):
    net, (n, d) = Net(), np.mgrid[1:257, 1:257].astype(np.float32)
    twos, tens = np.arange(-100, 100, dtype=np.float32), np.arange(11, dtype=np.float32)
    edges = np.float32([0, 1, np.inf, 3e38])
    with np.errstate(all="ignore"):
        expected = {
            net.add_layer("Div", net.given(n * d), net.given(d)): n,
            net.add_layer("Div", net.given(edges[:, None]), edges[:3]): edges[:, None] / edges[:3],
            net.add_layer("Sqrt", net.given(n * n)): n,
            net.add_layer("Pow", 2.0, net.given(twos)): 2.0 ** twos.astype(float),
            net.add_layer("Pow", 10.0, net.given(tens)): 10.0 ** tens.astype(float),
            net.add_layer("ReduceMean", net.given(n[:, :41].copy()), np.array([1])): n[:, :1],
        }
    with gpu_session(net.giving(*expected)) as session:
        for result, wanted in zip(session.run(None, net.feed), expected.values(), strict=True):
            np.testing.assert_array_equal(result, wanted)
