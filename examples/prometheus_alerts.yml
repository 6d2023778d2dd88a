# Alerts on moe-plugin's metrics. Name this file under rule_files in prometheus.yml. See docs/operating.md.
groups:
  - name: moe-plugin
    rules:
      - alert: MoePluginGone
        expr: >
          count by (job, instance) (max_over_time(moe_plugin_info[1d]))
          unless count by (job, instance) (moe_plugin_info)
        for: 30m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} is down, still loading, or serving without moe-plugin. Read its log."

      - alert: MoePluginSwapsFail
        expr: increase(moe_plugin_failed_swaps_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot copy experts to its GPU. Its log says why."

      - alert: MoePluginWaitsForTheStore
        expr: rate(moe_plugin_disk_wait_seconds_total[5m]) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} waits for its drive over half of the time. Give its experts more RAM."

      - alert: MoePluginExpertsOnOtherNodes
        expr: moe_plugin_own_node_ratio < 0.95
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} reads experts from other NUMA nodes. Its log has the remedy."

      - alert: MoePluginFewHugePages
        expr: moe_plugin_huge_page_ratio < 0.95
        for: 5m
        labels:
          severity: info
        annotations:
          summary: "{{ $labels.instance }} has experts outside huge pages. Its log has the remedy."
