# A collector on every node. A workload runs as user 1000, mounts the host's /run/layertap, and has
# the environment of the application in sidecar.yml, which names its service and pod. The Baseline
# pod security standard forbids that mount: there, use the sidecar.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: layertap
  labels: {app.kubernetes.io/name: layertap}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: layertap}
  template:
    metadata:
      labels: {app.kubernetes.io/name: layertap}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 20
      tolerations:
        - operator: Exists # nodes with GPUs or Arm processors are usually tainted
      containers:
        - name: collector
          image: layertap:0.1.0 # build compose/Dockerfile, and push it to your registry
          args:
            - collect
            - --listen=/run/layertap/collector.sock
            - --allow-user=1000
            - --http=0.0.0.0:9464
            - --otlp=http://otel-collector:4318
          env:
            - {name: OTEL_METRICS_EXPORTER, value: none}
            - name: NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: OTEL_RESOURCE_ATTRIBUTES, value: k8s.node.name=$(NODE)}
          ports:
            - {name: metrics, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /healthz, port: metrics}
          livenessProbe: # not /healthz, which also fails for a full disk that no restart mends
            tcpSocket: {port: metrics}
            initialDelaySeconds: 15
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            runAsUser: 0 # a client trusts only a collector of its own user, or of root
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: socket, mountPath: /run/layertap}
      volumes:
        - name: socket
          hostPath: {path: /run/layertap, type: DirectoryOrCreate}
