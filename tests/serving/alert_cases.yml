# For `promtool test rules`. The server `well` is upgraded after ten minutes, and must raise no alert.
rule_files:
  - ../../examples/prometheus_alerts.yml
tests:
  - interval: 1m
    input_series:
      - { series: 'moe_plugin_info{instance="well", version="1"}', values: "1x10 stale" }
      - { series: 'moe_plugin_info{instance="well", version="2"}', values: "_x20 1x40" }
      - { series: 'moe_plugin_failed_swaps_total{instance="well"}', values: "0x60" }
      - { series: 'moe_plugin_disk_wait_seconds_total{instance="well"}', values: "0+20x60" }
      - { series: 'moe_plugin_own_node_ratio{instance="well"}', values: "0.96x60" }
      - { series: 'moe_plugin_huge_page_ratio{instance="well"}', values: "0.96x60" }
      - { series: 'moe_plugin_info{instance="gone", version="1"}', values: "1x10 stale" }
      - { series: 'moe_plugin_failed_swaps_total{instance="ill"}', values: "0x50 1x10" }
      - { series: 'moe_plugin_disk_wait_seconds_total{instance="ill"}', values: "0+40x60" }
      - { series: 'moe_plugin_own_node_ratio{instance="ill"}', values: "0.94x60" }
      - { series: 'moe_plugin_huge_page_ratio{instance="ill"}', values: "0.94x60" }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 1h
        exp_samples:
          - { labels: '{alertname="MoePluginGone", instance="gone"}', value: 1 }
          - { labels: '{alertname="MoePluginSwapsFail", instance="ill"}', value: 1 }
          - { labels: '{alertname="MoePluginWaitsForTheStore", instance="ill"}', value: 1 }
          - { labels: '{alertname="MoePluginExpertsOnOtherNodes", instance="ill"}', value: 1 }
          - { labels: '{alertname="MoePluginFewHugePages", instance="ill"}', value: 1 }
