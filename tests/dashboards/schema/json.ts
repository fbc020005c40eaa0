// Grafana's types for a dashboard, with the options of each kind of panel, as JSON can spell them.
import type { AnnotationQuery, Dashboard, FieldConfig, FieldConfigSource, Panel } from "@grafana/schema";
import type * as bargauge from "@grafana/schema/dist/esm/raw/composable/bargauge/panelcfg/x/BarGaugePanelCfg_types.gen";
import type * as heatmap from "@grafana/schema/dist/esm/raw/composable/heatmap/panelcfg/x/HeatmapPanelCfg_types.gen";
import type * as stat from "@grafana/schema/dist/esm/raw/composable/stat/panelcfg/x/StatPanelCfg_types.gen";
import type * as table from "@grafana/schema/dist/esm/raw/composable/table/panelcfg/x/TablePanelCfg_types.gen";
import type * as timeseries from "@grafana/schema/dist/esm/raw/composable/timeseries/panelcfg/x/TimeSeriesPanelCfg_types.gen";

/** An enum becomes the union of its values. */
type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;

type PanelOf<Type, Options, Custom> = Omit<Panel, "type" | "options" | "fieldConfig"> & {
  type: Type;
  options: Options;
  fieldConfig: Omit<FieldConfigSource, "defaults"> & {
    defaults: Omit<FieldConfig, "custom"> & { custom?: Custom };
  };
};

/** The schema leaves these fields to the Prometheus data source. */
type PrometheusAnnotation = AnnotationQuery & { expr: string; titleFormat: string; textFormat: string };

export type DashboardJson = Json<
  Omit<Dashboard, "annotations" | "panels"> & {
    annotations: { list: PrometheusAnnotation[] };
    panels: Array<
      | PanelOf<"bargauge", bargauge.Options, never>
      | PanelOf<"heatmap", heatmap.Options, heatmap.FieldConfig>
      | PanelOf<"stat", stat.Options, never>
      | PanelOf<"table", table.Options, table.FieldConfig>
      | PanelOf<"timeseries", timeseries.Options, timeseries.FieldConfig>
    >;
  }
>;
