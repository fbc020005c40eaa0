"""Turns a board into Grafana's JSON, with grafana-foundation-sdk."""

import itertools
import json
import re
from pathlib import Path
from typing import Any

from grafana_foundation_sdk.builders import (
    bargauge,
    common,
    dashboard,
    heatmap,
    prometheus,
    stat,
    table,
    timeseries,
)
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as values
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

from .boards import Board, Panel
from .promql import FINDINGS, HOSTS, SERVICES

FOLDER = Path(__file__).parent / "grafana" / "json"

_SOURCE = values.DataSourceRef(type_val="prometheus", uid="${datasource}")
_HOSTS = 'job=~"$job", instance=~"$instance"'
_SERVICES = f'{_HOSTS}, service=~"$service"'
_RUNS = "layertap_inference_duration_seconds_count"
_HEIGHTS = {"stat": 4, "bars": 11}


def render(board: Board) -> str:
    """A board as the text of a Grafana dashboard file."""
    link = dashboard.DashboardLink("layertap").tags(["layertap"]).keep_time(True)
    builder = (
        dashboard.Dashboard(f"layertap / {board.title}")
        .uid(board.uid)
        .description(board.description)
        .tags(["layertap"])
        .readonly()
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(models.DashboardCursorSync.CROSSHAIR)
        .link(link.type(models.DashboardLinkType.DASHBOARDS).include_vars(True))
        .variables(_variables(board))
        .annotation(_findings_annotation(board))
    )
    ids = itertools.count(1)
    for row in board.rows:
        height = max(_HEIGHTS.get(panel.kind, 9) for panel in row)
        for panel in row:
            made = _panel(panel, board).id(next(ids))
            builder.with_panel(made.span(24 // len(row)).height(height))
    document = json.loads(JSONEncoder().encode(builder.build()))
    for variable in document["templating"]["list"]:
        for field in "auto", "auto_min", "auto_count":  # the builder's own; not in the schema
            variable.pop(field, None)
    for panel in document["panels"]:
        panel["options"].pop("footer", None)  # likewise
    return json.dumps(document, indent=2, ensure_ascii=False) + "\n"


def _variables(board: Board) -> list[Any]:
    """The dashboard's template variables: data source, job, instance, service and network."""

    def label(name: str, series: str, several: bool = True) -> dashboard.QueryVariable:
        variable = (
            dashboard.QueryVariable(name)
            .label(name.capitalize())
            .datasource(_SOURCE)
            .query(f"label_values({series}, {name})")
            .refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(models.VariableSort.ALPHABETICAL_ASC)
        )
        if several:
            everything = models.VariableOption(text="All", value="$__all")
            variable.multi(True).include_all(True).current(everything)
        return variable

    # "All" jobs is the list of ours, not ".+", or `up` would bring in every other target.
    variables = [
        dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"),
        label("job", "layertap_processes"),
        label("instance", 'layertap_processes{job=~"$job"}').all_value(".+"),
        # Its "All" must match the empty name too, which is in no list of values.
        label("service", f"{_RUNS}{{{_HOSTS}}}").all_value(".*"),
    ]
    runs = f"{_RUNS}{{{_SERVICES}}}"
    if not board.one_network:
        return [*variables, label("network", runs).all_value(".+")]
    earlier = dashboard.CustomVariable("earlier").label("Compare with").values("1h,6h,1d,7d")
    earlier.current(models.VariableOption(text="1h", value="1h"))
    return [*variables, label("network", runs, several=False), earlier]


def _findings_annotation(board: Board) -> dashboard.AnnotationQuery:
    """Shades every chart for as long as a finding lasts, and names its cause."""
    return (
        dashboard.AnnotationQuery()
        .name("Findings")
        .datasource(_SOURCE)
        .icon_color("red")
        .expr(_expanded(FINDINGS, board))
        .title_format("{{cause}}")
        .text_format("{{service}} {{network}} {{layer}}")
    )


def _expanded(query: str, board: Board) -> str:
    """A query with its `{@}` and `[~]` shorthands spelt out."""
    # Grafana escapes a variable as a regular expression only if it can hold several values.
    network = 'network="$network"' if board.one_network else 'network=~"$network"'
    matchers = {HOSTS: _HOSTS, SERVICES: _SERVICES, "@": f"{_SERVICES}, {network}"}
    query = re.sub(r"(?<=\{)@\w*", lambda shorthand: matchers[shorthand[0]], query)
    return query.replace("[~]", "[$__rate_interval]")


def _panel(panel: Panel, board: Board) -> Any:
    """Build a panel with its queries."""
    made = _table(panel) if panel.kind == "table" else _chart(panel).unit(panel.unit)
    made.title(panel.title).description(panel.description).datasource(_SOURCE)
    if panel.when_empty:
        made.no_value(panel.when_empty)
    for reference, (legend, query) in zip("ABCD", panel.queries.items(), strict=False):
        query = _expanded(query, board)
        target = prometheus.Dataquery().ref_id(reference).datasource(_SOURCE).legend_format(legend)
        if panel.kind in ("bars", "table"):
            target.expr(f"sort_desc({query})").instant()
        else:
            target.expr(query).range()
        if panel.kind in ("heatmap", "table"):
            target.format(PromQueryFormat(panel.kind))
        made.with_target(target.exemplar(panel.exemplars))
    return made


def _table(panel: Panel) -> table.Panel:
    """A row for each series: its labels as text, even a layer named "12", and then its value."""
    (legend,) = panel.queries
    labels = re.findall(r"\w+", legend)
    columns = {
        "excludeByName": {"Time": True},
        "indexByName": {name: place for place, name in enumerate([*labels, "Value"])},
        "renameByName": {label: label.capitalize() for label in labels},
    }
    made = table.Panel().unit("string").cell_options(values.TableAutoCellOptions())
    made.with_transformation(models.DataTransformerConfig("organize", options=columns))
    return made.override_by_name("Value", [models.DynamicConfigValue("unit", panel.unit)])


def _chart(panel: Panel) -> Any:
    """The Grafana panel builder for a panel's kind, with its display options set."""
    last = common.ReduceDataOptions().calcs(["lastNotNull"])
    blue = dashboard.FieldColor().mode(models.FieldColorModeId.FIXED).fixed_color("blue")
    if panel.kind == "stat":
        return stat.Panel().reduce_options(last).color_scheme(blue)
    if panel.kind == "bars":
        bars = bargauge.Panel().reduce_options(last).color_scheme(blue).min(0)
        bars.display_mode(values.BarGaugeDisplayMode.BASIC)
        return bars.orientation(values.VizOrientation.HORIZONTAL)
    if panel.kind == "heatmap":
        return heatmap.Panel().calculate(False).y_axis(heatmap.YAxisConfig().unit(panel.unit))
    legend = common.VizLegendOptions().show_legend(True).placement(values.LegendPlacement.BOTTOM)
    tooltip = common.VizTooltipOptions().mode(values.TooltipDisplayMode.MULTI)
    lines = timeseries.Panel().min(0).legend(legend)
    lines.tooltip(tooltip.sort(values.SortOrder.DESCENDING))
    if panel.kind == "stack":
        lines.fill_opacity(40).stacking(common.StackingConfig().mode(values.StackingMode.NORMAL))
    return lines
