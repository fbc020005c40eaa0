# A regression is a rise of the last 10 minutes over an hour that ended 30 minutes ago. It is
# reported for about an hour, after which the new level is the baseline.
# Every rule keeps `service`: two applications' networks of one name may be different models.
groups:
  - name: layertap.records
    rules:
      - record: job_network:layertap_inferences:rate10m
        expr: sum by (job, service, network) (rate(layertap_inference_duration_seconds_count[10m]))
      - record: job_network:layertap_inference_errors:ratio_rate10m
        expr: |
          sum by (job, service, network) (rate(layertap_inference_errors_total[10m]))
          / (job_network:layertap_inferences:rate10m > 0)
      - record: job_network:layertap_inference_duration_seconds:p99_10m
        expr: |
          histogram_quantile(0.99,
            sum by (job, service, network, le) (rate(layertap_inference_duration_seconds_bucket[10m])))
          and job_network:layertap_inferences:rate10m > 0
      - record: job_network:layertap_inference_duration_seconds:mean10m
        expr: |
          sum by (job, service, network) (rate(layertap_inference_duration_seconds_sum[10m]))
          / (job_network:layertap_inferences:rate10m > 0)
      # By name alone, so that a layer which changes backend is still compared with itself.
      - record: job_network_layer:layertap_layer_duration_seconds:mean10m
        expr: |
          sum by (job, service, network, layer) (rate(layertap_layer_duration_seconds_sum[10m]))
          / (sum by (job, service, network, layer) (rate(layertap_layer_duration_seconds_count[10m])) > 0)
      - record: job_network:layertap_fallback_busy_seconds:ratio_rate10m
        expr: |
          sum by (job, service, network) (rate(layertap_fallback_busy_seconds_total[10m]))
          / (sum by (job, service, network) (rate(layertap_backend_busy_seconds_total[10m])) > 0)

  - name: layertap.alerts
    rules:
      # A collector explains its own host, so this alert is for one instance. Many small findings
      # are true but not worth waking for: one must cost 5% of the mean inference there.
      - alert: LayertapFinding
        expr: |
          layertap_finding_cost_seconds
          > on (job, instance, service, network) group_left ()
          0.05 * rate(layertap_inference_duration_seconds_sum[10m])
          / (rate(layertap_inference_duration_seconds_count[10m]) > 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.network }} has become slower, and the cause is {{ $labels.cause }}.'
          description: '{{ $labels.cause }}{{ with $labels.layer }} at {{ . }}{{ end }} adds {{ $value | humanizeDuration }} to each inference of {{ $labels.network }}{{ with $labels.service }} in {{ . }}{{ end }}. For the evidence and advice: layertap explain http://{{ $labels.instance }}'
      # The mean is exact. A quantile moves a bucket at a time, so it gets a wider margin.
      - alert: LayertapLatencyRegression
        expr: |
          (
            job_network:layertap_inference_duration_seconds:mean10m
            / avg_over_time(job_network:layertap_inference_duration_seconds:mean10m[1h] offset 30m)
            > 1.25
          or
            job_network:layertap_inference_duration_seconds:p99_10m
            / avg_over_time(job_network:layertap_inference_duration_seconds:p99_10m[1h] offset 30m)
            > 2
          )
          and job_network:layertap_inferences:rate10m > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A network has become slower.
          description: '{{ $labels.network }}{{ with $labels.service }} in {{ . }}{{ end }} takes {{ $value | printf "%.1f" }} times as long as it did, in the mean or at p99.'
      # The rise, over all its calls, must also be 5% of the inferences' time, or tiny layers would
      # never be quiet.
      - alert: LayertapLayerRegression
        expr: |
          job_network_layer:layertap_layer_duration_seconds:mean10m
          / avg_over_time(job_network_layer:layertap_layer_duration_seconds:mean10m[1h] offset 30m)
          > 1.5
          and (
            (
              job_network_layer:layertap_layer_duration_seconds:mean10m
              - avg_over_time(job_network_layer:layertap_layer_duration_seconds:mean10m[1h] offset 30m)
            )
            * sum by (job, service, network, layer) (rate(layertap_layer_duration_seconds_count[10m]))
            > on (job, service, network) group_left ()
            0.05 * job_network:layertap_inference_duration_seconds:mean10m
            * job_network:layertap_inferences:rate10m
          )
          and on (job, service, network) job_network:layertap_inferences:rate10m > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One layer has become slower.
          description: '{{ $labels.layer }} of {{ $labels.network }}{{ with $labels.service }} in {{ . }}{{ end }} takes {{ $value | printf "%.1f" }} times as long as it did.'
      - alert: LayertapBackendFallback
        expr: job_network:layertap_fallback_busy_seconds:ratio_rate10m > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Much of a network is not on its preferred backend.
          description: '{{ $labels.network }}{{ with $labels.service }} in {{ . }}{{ end }} spends {{ $value | humanizePercentage }} of its time in layers that fell back.'
      - alert: LayertapInferenceErrors
        expr: job_network:layertap_inference_errors:ratio_rate10m > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Inferences are failing.
          description: '{{ $value | humanizePercentage }} of the inferences of {{ $labels.network }}{{ with $labels.service }} in {{ . }}{{ end }} fail.'
      - alert: LayertapTelemetryDropped
        expr: |
          sum by (job, instance, stage) (rate(layertap_dropped_inferences_total{stage!="timeline_off"}[5m])) > 0
          or sum by (job, instance, signal, reason) (rate(layertap_otel_dropped_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Telemetry is being lost. Inference is not affected.
          description: '{{ $labels.instance }} keeps losing {{ or $labels.signal "inferences" }} ({{ or $labels.reason $labels.stage }}).'
      - alert: LayertapSeriesCapReached
        expr: count by (job, instance) (layertap_series_overflowed == 1)
        for: 10m
        labels: {severity: info}
        annotations:
          summary: New networks or layers are being merged into one series.
          description: 'Raise --max-series on {{ $labels.instance }}, or look for names that never repeat.'
