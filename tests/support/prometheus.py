"""A real Prometheus server, and readers of the exposition formats."""

import contextlib
import json
import subprocess
import urllib.error
import urllib.parse
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from layertap.exporters.metrics import totals_of
from layertap.exporters.prometheus.exposition import Exposition

from .outside import eventually, free_port, program

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def get(url, **headers):
    with _DIRECT.open(urllib.request.Request(url, headers=headers), timeout=60) as response:
        return response.read()


class Samples(list):
    """The samples of one scrape."""

    @classmethod
    def parse(cls, body):
        families = text_string_to_metric_families(body.decode())
        return cls(sample for family in families for sample in family.samples)

    @classmethod
    def of(cls, metrics):
        return cls.parse(Exposition(totals_of(metrics)).render())

    def named(self, name, **labels):
        return [
            sample
            for sample in self
            if sample.name == f"layertap_{name}" and labels.items() <= sample.labels.items()
        ]

    def total(self, name, **labels):
        """The sum of the matching series, or None if there are none."""
        found = self.named(name, **labels)
        return sum(sample.value for sample in found) if found else None


def scrape(url):
    return Samples.parse(get(f"{url}/metrics"))


def check_metrics(body):
    command = [program("promtool", "prometheus"), "check", "metrics"]
    result = subprocess.run(command, input=body, capture_output=True, timeout=60)
    assert (result.returncode, result.stdout + result.stderr) == (0, b"")


class Prometheus:
    def __init__(self, url):
        self.url = url

    def api(self, path, **parameters):
        try:
            body = get(f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}")
        except urllib.error.HTTPError as error:
            raise AssertionError(f"{parameters}: {error.read().decode()}") from None
        return json.loads(body)["data"]

    def query(self, query):
        """[(labels, value)]"""
        found = self.api("query", query=query)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]

    def value(self, query):
        """The value of a query's one series, or None if it has none."""
        found = self.query(query)
        assert len(found) <= 1, found
        return found[0][1] if found else None

    def ready(self):
        with contextlib.suppress(OSError):
            return get(f"{self.url}/-/ready")


@contextlib.contextmanager
def prometheus(folder, urls, rules=()):
    """A server that scrapes `urls` four times a second, as the job `layertap`."""
    targets = [url.removeprefix("http://") for url in urls]
    settings = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "1s"},
        "rule_files": list(map(str, rules)),
        "scrape_configs": [{"job_name": "layertap", "static_configs": [{"targets": targets}]}],
    }
    (folder / "prometheus.yml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    command = [
        program("prometheus", "prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'tsdb'}",
        f"--web.listen-address={address}",
        "--enable-feature=exemplar-storage",
        "--log.level=warn",
    ]
    with subprocess.Popen(command) as process:
        try:
            server = Prometheus(f"http://{address}")
            eventually(server.ready)
            yield server
        finally:
            process.kill()
