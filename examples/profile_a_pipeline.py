"""Profiles a plain numpy pipeline with `layertap.pipe` alone: no model and no runtime.

With `layertap collect` running, set LAYERTAP_ADDRESS=default to see the stages on /metrics too.
"""

from collections import defaultdict

import numpy as np

from layertap.pipe import Batch, ProfilingOptions, ProfilingService, Stages


class Spectrogram:
    """Implements IInitialiseProfilingService and IReportStructure, as a runtime does."""

    def __init__(self, options: ProfilingOptions) -> None:
        self.service = ProfilingService(options, initialiser=self, reporter=self)
        self.stages = Stages(self.service, "spectrogram", ["window", "transform", "magnitude"])
        self.service.start()

    def initialise_profiling_service(self, service: ProfilingService) -> None:
        self.samples = service.register_counter(
            "Audio", "Samples", "Samples heard", units="samples"
        )

    def report_structure(self, service: ProfilingService) -> None:
        self.stages.report_structure(service)

    def __call__(self, audio: np.ndarray) -> np.ndarray:
        with self.stages.run() as lap:
            frames = audio.reshape(-1, 256) * np.hanning(256)
            lap()
            spectrum = np.fft.rfft(frames)
            lap()
            magnitude = np.abs(spectrum)
            lap()
        self.samples.add(audio.size)
        return magnitude


class Medians:
    """A sink: it is given batches on a background thread, and closed at the end."""

    def __init__(self) -> None:
        self.times_ns: dict[str, list[int]] = defaultdict(list)

    def write(self, batch: Batch) -> None:
        for runs in batch.inferences:
            for workload, times_ns in zip(runs.plan.workloads, runs.layer_ns.T, strict=True):
                self.times_ns[workload.layer.name] += times_ns.tolist()

    def close(self) -> None:
        for stage, times_ns in self.times_ns.items():
            print(f"{stage:<10} {len(times_ns)} runs, median {np.median(times_ns) / 1000:.1f} us")


if __name__ == "__main__":
    spectrogram = Spectrogram(ProfilingOptions(sinks=[Medians()]))
    noise = np.random.default_rng(0).normal(size=16_384)
    for _ in range(200):
        spectrogram(noise)
    spectrogram.service.close()
