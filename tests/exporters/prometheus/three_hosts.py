"""Run by test_three_hosts.py, as the root of namespaces that vanish with it."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.support.collect import collecting
from tests.support.outside import eventually
from tests.support.prometheus import prometheus

HOSTS = (1, 2, 3)
RUNS = "layertap_inference_duration_seconds_count"
WORKLOAD = """
import sys
from layertap.pipe import ProfilingOptions, ProfilingService, Stages

with ProfilingService(ProfilingOptions(address="@hosts")) as service:
    stages = Stages(service, "net", ["first", "second"])
    assert service.wait_for_profiler(60)
    for count in sys.stdin:
        for _ in range(int(count)):
            with stages.run() as lap:
                lap()
                lap()
"""


def run(command, *prefix):
    subprocess.run([*prefix, *command.split()], check=True)


def on(host):
    return "nsenter", f"--net=/run/netns/host{host}"


def address(host):
    return f"10.0.{host}.2:9464"


def connect(host):
    run(f"ip netns add host{host}")
    run(f"ip link add to{host} type veth peer name eth0 netns host{host}")
    run(f"ip address add 10.0.{host}.1/24 dev to{host}")
    run(f"ip link set to{host} up")
    run(f"ip address add 10.0.{host}.2/24 dev eth0", *on(host))
    run("ip link set eth0 up", *on(host))


def main(folder):
    run("mount -t tmpfs none /run")
    run("ip link set lo up")
    with ExitStack() as stack:
        server = stack.enter_context(prometheus(folder, map(address, HOSTS)))
        workers = []
        for host in HOSTS:
            connect(host)
            stack.enter_context(collecting("--listen=@hosts", http=address(host), prefix=on(host)))
            command = [*on(host), sys.executable, "-c", WORKLOAD]
            workers.append(stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE)))

        def work(*counts):
            for worker, count in zip(workers, counts, strict=True):
                worker.stdin.write(b"%d\n" % count)
                worker.stdin.flush()

        def expect(query, *values):
            def seen():
                found = {labels["instance"]: value for labels, value in server.query(query)}
                return tuple(found.get(address(host)) for host in HOSTS)

            eventually(lambda: seen() == values)

        work(100, 200, 300)
        expect(RUNS, 100, 200, 300)

        run("ip link set to2 down")
        expect("up", 1, 0, 1)
        work(10, 20, 30)
        expect(RUNS, 110, None, 330)

        run("ip link set to2 up")
        expect(RUNS, 110, 220, 330)
        expect("sum by (instance) (layertap_layer_duration_seconds_count)", 220, 440, 660)
        expect("sum by (instance) (layertap_dropped_inferences_total)", 0, 0, 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
