apiVersion: 1
providers:
  - name: layertap
    folder: layertap
    type: file
    options:
      path: /var/lib/layertap/dashboards
