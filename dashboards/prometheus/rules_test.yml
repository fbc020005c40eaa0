# promtool test rules rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  - name: a lasting finding is reported with its cause; a small one, a brief one and an idle network's are not
    interval: 1m
    input_series:
      - series: 'layertap_inference_duration_seconds_count{job="j", instance="a:9464", service="shop", network="bert"}'
        values: 0+600x40
      - series: 'layertap_inference_duration_seconds_sum{job="j", instance="a:9464", service="shop", network="bert"}'
        values: 0+6x40
      - series: 'layertap_finding_cost_seconds{job="j", instance="a:9464", service="shop", network="bert", cause="backend_fallback", layer="conv"}'
        values: _x10 0.004x15 stale
      - series: 'layertap_finding_cost_seconds{job="j", instance="a:9464", service="shop", network="bert", cause="gc_pause"}'
        values: _x10 0.0002x30
      - series: 'layertap_finding_cost_seconds{job="j", instance="a:9464", service="shop", network="bert", cause="lock_wait"}'
        values: _x17 0.004x3 stale
      - series: 'layertap_inference_duration_seconds_count{job="j", instance="b:9464", network="bert"}'
        values: 0+600x40
      - series: 'layertap_inference_duration_seconds_sum{job="j", instance="b:9464", network="bert"}'
        values: 0+0.6x40
      - series: 'layertap_finding_cost_seconds{job="j", instance="b:9464", network="bert", cause="cpu_contention"}'
        values: _x10 0.0002x15 stale
      - series: 'layertap_inference_duration_seconds_count{job="j", instance="b:9464", network="idle"}'
        values: 600x40
      - series: 'layertap_inference_duration_seconds_sum{job="j", instance="b:9464", network="idle"}'
        values: 6x40
      - series: 'layertap_finding_cost_seconds{job="j", instance="b:9464", network="idle", cause="input_shape"}'
        values: 0.004x40
    alert_rule_test:
      - {alertname: LayertapFinding, eval_time: 12m, exp_alerts: []}
      - alertname: LayertapFinding
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, instance: "a:9464", service: shop, network: bert, cause: backend_fallback, layer: conv, severity: warning}
            exp_annotations:
              summary: bert has become slower, and the cause is backend_fallback.
              description: "backend_fallback at conv adds 4ms to each inference of bert in shop. For the evidence and advice: layertap explain http://a:9464"
          - exp_labels: {job: j, instance: "b:9464", network: bert, cause: cpu_contention, severity: warning}
            exp_annotations:
              summary: bert has become slower, and the cause is cpu_contention.
              description: "cpu_contention adds 200us to each inference of bert. For the evidence and advice: layertap explain http://b:9464"
      - {alertname: LayertapFinding, eval_time: 30m, exp_alerts: []}

  - name: a network doubles at 100m; a steady one and a nearly idle one stay quiet
    interval: 1m
    input_series:
      - series: 'layertap_inference_duration_seconds_count{job="j", network="slower"}'
        values: 0+600x130
      - series: 'layertap_inference_duration_seconds_sum{job="j", network="slower"}'
        values: 0+6x100 612+12x30
      - series: 'layertap_inference_duration_seconds_count{job="j", network="steady"}'
        values: 0+600x130
      - series: 'layertap_inference_duration_seconds_sum{job="j", network="steady"}'
        values: 0+6x130
      - series: 'layertap_inference_duration_seconds_count{job="j", network="idle"}'
        values: 0+1x130
      - series: 'layertap_inference_duration_seconds_sum{job="j", network="idle"}'
        values: 0+1x100 105+5x30
    alert_rule_test:
      - {alertname: LayertapLatencyRegression, eval_time: 100m, exp_alerts: []}
      - alertname: LayertapLatencyRegression
        eval_time: 125m
        exp_alerts:
          - exp_labels: {job: j, network: slower, severity: warning}
            exp_annotations:
              summary: A network has become slower.
              description: slower takes 2.0 times as long as it did, in the mean or at p99.

  - name: a small service doubles beside a busy one whose network has the same name
    interval: 1m
    input_series:
      - series: 'layertap_inference_duration_seconds_count{job="j", service="shop", network="model"}'
        values: 0+600x130
      - series: 'layertap_inference_duration_seconds_sum{job="j", service="shop", network="model"}'
        values: 0+6x100 612+12x30
      - series: 'layertap_layer_duration_seconds_count{job="j", service="shop", network="model", layer="looped"}'
        values: 0+60000x130
      - series: 'layertap_layer_duration_seconds_sum{job="j", service="shop", network="model", layer="looped"}'
        values: 0+3x100 309+9x30
      - series: 'layertap_inference_duration_seconds_count{job="j", network="model"}'
        values: 0+60000x130
      - series: 'layertap_inference_duration_seconds_sum{job="j", network="model"}'
        values: 0+600x130
    alert_rule_test:
      - alertname: LayertapLatencyRegression
        eval_time: 125m
        exp_alerts:
          - exp_labels: {job: j, service: shop, network: model, severity: warning}
            exp_annotations:
              summary: A network has become slower.
              description: model in shop takes 2.0 times as long as it did, in the mean or at p99.
      - alertname: LayertapLayerRegression
        eval_time: 125m
        exp_alerts:
          - exp_labels: {job: j, service: shop, network: model, layer: looped, severity: warning}
            exp_annotations:
              summary: One layer has become slower.
              description: looped of model in shop takes 3.0 times as long as it did.

  - name: only the tail grows
    interval: 1m
    input_series:
      - series: 'layertap_inference_duration_seconds_count{job="j", network="tail"}'
        values: 0+1000x130
      - series: 'layertap_inference_duration_seconds_sum{job="j", network="tail"}'
        values: 0+10x130
      - series: 'layertap_inference_duration_seconds_bucket{job="j", network="tail", le="0.01"}'
        values: 0+1000x100 100980+980x30
      - series: 'layertap_inference_duration_seconds_bucket{job="j", network="tail", le="0.05"}'
        values: 0+1000x130
      - series: 'layertap_inference_duration_seconds_bucket{job="j", network="tail", le="+Inf"}'
        values: 0+1000x130
    alert_rule_test:
      - {alertname: LayertapLatencyRegression, eval_time: 100m, exp_alerts: []}
      - alertname: LayertapLatencyRegression
        eval_time: 125m
        exp_alerts:
          - exp_labels: {job: j, network: tail, severity: warning}
            exp_annotations:
              summary: A network has become slower.
              description: tail takes 3.0 times as long as it did, in the mean or at p99.

  - name: a layer triples as it changes backend; a tiny one that triples stays quiet
    interval: 1m
    input_series:
      - series: 'layertap_inference_duration_seconds_count{job="j", network="n"}'
        values: 0+600x130
      - series: 'layertap_inference_duration_seconds_sum{job="j", network="n"}'
        values: 0+6x100 608+8x30
      - series: 'layertap_layer_duration_seconds_count{job="j", network="n", layer="conv", backend="CpuAcc"}'
        values: 0+600x100 60000x30
      - series: 'layertap_layer_duration_seconds_sum{job="j", network="n", layer="conv", backend="CpuAcc"}'
        values: 0+1x100 100x30
      - series: 'layertap_layer_duration_seconds_count{job="j", network="n", layer="conv", backend="CpuRef"}'
        values: _x100 0+600x30
      - series: 'layertap_layer_duration_seconds_sum{job="j", network="n", layer="conv", backend="CpuRef"}'
        values: _x100 0+3x30
      - series: 'layertap_layer_duration_seconds_count{job="j", network="n", layer="tiny", backend="CpuAcc"}'
        values: 0+600x130
      - series: 'layertap_layer_duration_seconds_sum{job="j", network="n", layer="tiny", backend="CpuAcc"}'
        values: 0+0.01x100 1.03+0.03x30
    alert_rule_test:
      - {alertname: LayertapLayerRegression, eval_time: 100m, exp_alerts: []}
      - alertname: LayertapLayerRegression
        eval_time: 125m
        exp_alerts:
          - exp_labels: {job: j, network: "n", layer: conv, severity: warning}
            exp_annotations:
              summary: One layer has become slower.
              description: conv of n takes 3.0 times as long as it did.

  - name: fallback matters by its share of time
    interval: 1m
    input_series:
      - series: 'layertap_fallback_busy_seconds_total{job="j", network="much"}'
        values: 0+5x30
      - series: 'layertap_backend_busy_seconds_total{job="j", network="much"}'
        values: 0+10x30
      - series: 'layertap_fallback_busy_seconds_total{job="j", network="little"}'
        values: 0+0.1x30
      - series: 'layertap_backend_busy_seconds_total{job="j", network="little"}'
        values: 0+10x30
    alert_rule_test:
      - {alertname: LayertapBackendFallback, eval_time: 5m, exp_alerts: []}
      - alertname: LayertapBackendFallback
        eval_time: 25m
        exp_alerts:
          - exp_labels: {job: j, network: much, severity: warning}
            exp_annotations:
              summary: Much of a network is not on its preferred backend.
              description: much spends 50% of its time in layers that fell back.

  - name: errors matter by their share of inferences
    interval: 1m
    input_series:
      - series: 'layertap_inference_duration_seconds_count{job="j", network="often"}'
        values: 0+1000x30
      - series: 'layertap_inference_errors_total{job="j", network="often"}'
        values: 0+50x30
      - series: 'layertap_inference_duration_seconds_count{job="j", network="seldom"}'
        values: 0+1000x30
      - series: 'layertap_inference_errors_total{job="j", network="seldom"}'
        values: 0+1x30
    alert_rule_test:
      - {alertname: LayertapInferenceErrors, eval_time: 3m, exp_alerts: []}
      - alertname: LayertapInferenceErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: j, network: often, severity: critical}
            exp_annotations:
              summary: Inferences are failing.
              description: 5% of the inferences of often fail.

  - name: lasting loss is reported; a single burst is not
    interval: 1m
    input_series:
      - series: 'layertap_dropped_inferences_total{job="j", instance="a", stage="ring"}'
        values: 0+10x30
      - series: 'layertap_dropped_inferences_total{job="j", instance="b", stage="ring"}'
        values: 0x12 500x18
      - series: 'layertap_dropped_inferences_total{job="j", instance="full", stage="write"}'
        values: 0+10x30
      - series: 'layertap_otel_dropped_total{job="j", instance="c", signal="traces", reason="queue_full"}'
        values: 0+10x30
    alert_rule_test:
      - {alertname: LayertapTelemetryDropped, eval_time: 5m, exp_alerts: []}
      - alertname: LayertapTelemetryDropped
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: j, instance: a, stage: ring, severity: warning}
            exp_annotations:
              summary: Telemetry is being lost. Inference is not affected.
              description: a keeps losing inferences (ring).
          - exp_labels: {job: j, instance: full, stage: write, severity: warning}
            exp_annotations:
              summary: Telemetry is being lost. Inference is not affected.
              description: full keeps losing inferences (write).
          - exp_labels: {job: j, instance: c, signal: traces, reason: queue_full, severity: warning}
            exp_annotations:
              summary: Telemetry is being lost. Inference is not affected.
              description: c keeps losing traces (queue_full).

  - name: a metric at its cap
    interval: 1m
    input_series:
      - series: 'layertap_series_overflowed{job="j", instance="a", metric="m"}'
        values: 1x20
      - series: 'layertap_series_overflowed{job="j", instance="b", metric="m"}'
        values: 0x20
    alert_rule_test:
      - alertname: LayertapSeriesCapReached
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: j, instance: a, severity: info}
            exp_annotations:
              summary: New networks or layers are being merged into one series.
              description: Raise --max-series on a, or look for names that never repeat.
