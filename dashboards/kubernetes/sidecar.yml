# An application with a collector in its own pod. It needs no host folder, so it passes the Baseline
# and Restricted pod security standards. Kubernetes 1.29 or later starts such a sidecar before the
# application, and stops it after.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shop
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: shop}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shop}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      securityContext:
        runAsUser: 1000 # both containers: each end trusts only its own user, and root
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: layertap
          image: layertap:0.1.0 # build compose/Dockerfile, and push it to your registry
          restartPolicy: Always
          args:
            - collect
            - --listen=/run/layertap/collector.sock
            - --http=0.0.0.0:9464
            - --otlp=http://otel-collector:4318
          env:
            - {name: OTEL_METRICS_EXPORTER, value: none}
          ports:
            - {name: metrics, containerPort: 9464}
          livenessProbe: # no readiness probe: telemetry must not take the pod out of service
            tcpSocket: {port: metrics}
            initialDelaySeconds: 15
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: layertap, mountPath: /run/layertap}
      containers:
        - name: application
          image: shop:1.0 # yours
          env:
            - {name: LAYERTAP_ADDRESS, value: /run/layertap/collector.sock}
            - {name: OTEL_SERVICE_NAME, value: shop}
            - name: POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: k8s.pod.name=$(POD),k8s.namespace.name=$(NAMESPACE),k8s.node.name=$(NODE)
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: layertap, mountPath: /run/layertap}
      volumes:
        - name: layertap
          emptyDir: {}
