"""The committed dashboards, rules and deployment files, against their own tools' checks."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from layertap.cli.collect import collect
from layertap.dashboards.boards import BOARDS
from layertap.dashboards.render import FOLDER, render
from layertap.exporters.metrics.catalogue import FAMILIES
from layertap.exporters.prometheus.layout import family_name
from tests.support.outside import ROOT, missing, program

DASHBOARDS = ROOT / "dashboards"
UNITS = {"Bps", "bytes", "flops", "ns", "ops", "percentunit", "reqps", "s", "short", "string"}


def load(relative):
    return yaml.safe_load((DASHBOARDS / relative).read_text())


def test_the_json_is_what_the_generator_writes():
    committed = {path.stem: path.read_text() for path in FOLDER.glob("*.json")}
    assert committed == {board.uid: render(board) for board in BOARDS}, (
        "run python -m layertap.dashboards"
    )


@pytest.mark.parametrize("board", BOARDS, ids=lambda board: board.uid)
def test_every_panel_is_described_placed_and_follows_the_variables(board):
    document = json.loads(render(board))
    variables = [variable["name"] for variable in document["templating"]["list"]]
    assert variables[:5] == ["datasource", "job", "instance", "service", "network"]
    cells = []
    for panel in document["panels"]:
        assert panel["description"]
        assert panel["fieldConfig"]["defaults"]["unit"] in UNITS
        assert panel["datasource"]["uid"] == "${datasource}"
        x, y, w, h = map(panel["gridPos"].get, "xywh")
        cells += [(column, row) for column in range(x, x + w) for row in range(y, y + h)]
        for target in panel["targets"]:
            for selector in re.findall(r"\{.*?\}", target["expr"]):
                assert selector.startswith('{job=~"$job", instance=~"$instance"')
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_the_json_fits_grafanas_schema_and_a_misspelling_does_not(tmp_path):
    shutil.copytree(Path(__file__).with_name("schema"), tmp_path, dirs_exist_ok=True)
    quiet = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-update-notifier"]
    if subprocess.run([program("npm", "npm"), "install", *quiet], cwd=tmp_path).returncode:
        missing("needs @grafana/schema and typescript, which npm could not install")
    documents = {board.uid: render(board) for board in BOARDS}
    documents["wrong-key"] = render(BOARDS[0]).replace('"fillOpacity"', '"fillOpacty"')
    documents["wrong-value"] = render(BOARDS[0]).replace('"bottom"', '"below"')
    for name, document in documents.items():
        source = f'export const it: import("./json").DashboardJson = {document}'
        (tmp_path / f"{name}.ts").write_text(source)
    flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--target", "es2022"]
    command = ["node_modules/.bin/tsc", *flags, *(f"{name}.ts" for name in documents)]
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert set(re.findall(r"^(\S+)\.ts\(", errors, re.M)) == {"wrong-key", "wrong-value"}, errors


@pytest.mark.parametrize("check", ["test rules rules_test.yml", "check config prometheus.yml"])
def test_promtool_passes(check):
    command = [program("promtool", "prometheus"), *check.split()]
    assert subprocess.run(command, cwd=DASHBOARDS / "prometheus").returncode == 0


def test_every_alert_has_a_case_and_names_only_real_metrics():
    rules = [rule for group in load("prometheus/rules.yml")["groups"] for rule in group["rules"]]
    cases = load("prometheus/rules_test.yml")["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if t["exp_alerts"]}
    assert fired == {rule["alert"] for rule in rules if "alert" in rule}
    used = re.findall(r"(?<![:\w])layertap_\w+", " ".join(rule["expr"] for rule in rules))
    families = {re.sub("_(total|sum|count|bucket)$", "", name) for name in used}
    assert families <= set(map(family_name, FAMILIES))


def test_pods_reach_a_collector_on_any_node_and_under_any_policy():
    daemon, pod = (
        load(f"kubernetes/{name}.yml")["spec"]["template"]["spec"]
        for name in ("daemonset", "sidecar")
    )
    assert daemon["tolerations"] == [{"operator": "Exists"}]
    assert all("emptyDir" in volume for volume in pod["volumes"])
    settings = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    for collector in daemon["containers"][0], pod["initContainers"][0]:
        assert f"--listen={settings['LAYERTAP_ADDRESS']}" in collector["args"]
    assert "k8s.pod.name=$(POD)" in settings["OTEL_RESOURCE_ATTRIBUTES"] and "POD" in settings


def test_the_deployment_files_are_valid_and_use_real_options():
    daemons, services = load("kubernetes/daemonset.yml"), load("compose/compose.yml")["services"]
    deployment = load("kubernetes/sidecar.yml")
    for manifest in daemons, deployment:
        kubernetes_validate.validate(manifest, kubernetes_validate.latest_version(), strict=True)
    app = typer.Typer()
    app.command()(collect)
    (container,) = daemons["spec"]["template"]["spec"]["containers"]
    (sidecar,) = deployment["spec"]["template"]["spec"]["initContainers"]
    for name, *options in container["args"], sidecar["args"], services["collector"]["command"]:
        parsed = typer.main.get_command(app).make_context(name, options).params
        assert parsed["http"] == "0.0.0.0:9464"
    for service in services.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        for volume in service.get("volumes", ()):
            source = volume.partition(":")[0]
            assert not source.startswith(".") or (DASHBOARDS / "compose" / source).exists()
