apiVersion: 1
providers:
  - name: bulkhead
    type: file
    options:
      path: /etc/grafana/dashboards
