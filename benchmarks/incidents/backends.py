"""CpuAcc with a fault. Each function takes the program, and returns a backend's class."""

from layertap.pipe.model import now_ns
from layertap.runtime.backends import Runner, WorkloadFactory
from layertap.runtime.backends.cpu_acc import CpuAcc


def delaying(program):
    """Serves the program's `delays` after each stage, and counts them in their layers' rows."""

    class DelayedRunner(Runner):
        def __init__(self, inner, rows, stamps):
            self._inner, self._stamps = inner, stamps
            self._rows = {getattr(row, "name", None): n for n, row in enumerate(rows)}

        def resize(self, registers):
            self._inner.resize(registers)

        def run(self, inputs, into, timed):
            start_ns, stamps = now_ns(), self._stamps
            outputs = self._inner.run(inputs, into, timed)
            for name, delay in program.delays.items():
                if (row := self._rows.get(name)) is not None:
                    own_s = int(stamps[row] - (stamps[row - 1] if row else start_ns)) / 1e9
                    began_ns = now_ns()
                    delay(own_s)
                    taken_ns = now_ns() - began_ns
                    stamps[row:] += taken_ns
            return outputs

    class Factory(WorkloadFactory):
        def __init__(self, inner):
            self._inner = inner

        def compile(self, segment):
            stage = self._inner.compile(segment)
            plain = stage.create_runner
            stage.create_runner = lambda stamps: DelayedRunner(plain(stamps), stage.rows, stamps)
            return stage

    class Delaying(CpuAcc):
        name, _takes_symbols = "Delaying", True

        def create_workload_factory(self, network_id):
            return Factory(super().create_workload_factory(network_id))

    return Delaying


def static(_):
    """Is planned for each shape, as most backends of other people are."""
    return type("Static", (CpuAcc,), {"name": "Static"})


DECLINED = {"convnet": "1.conv1", "resnet18": "layer3.0.conv2", "mobilenetv2": "stage2.1.depthwise"}


def declining(program):
    """Declines the model's layer in `DECLINED`, under CpuAcc's own name."""
    willing, name = CpuAcc.decline, DECLINED[program.scene.model]
    CpuAcc.decline = lambda self, x, tensors: (
        "staged" if x.name == name else willing(self, x, tensors)
    )
    return "CpuAcc"


BACKENDS = {"delaying": delaying, "static": static, "declining": declining}
