{{- $keda := .Values.keda | default dict }}
{{- $gateways := $keda.selector | default (printf "job=%q" (include "router.job" .)) }}
{{- range $name, $engine := .Values.vllm }}
{{- with include "router.scale" $engine | fromYaml }}
{{- $deployment := printf "%s-%s" (include "router.name" $) $name }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "router.metadata" (dict "root" $ "suffix" $name "component" (printf "vllm-%s" $name)) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $deployment }}}
  minReplicaCount: {{ int .min }}
  maxReplicaCount: {{ int .max }}
  # The advice has already waited before it falls, so neither KEDA nor its HPA waits again.
  cooldownPeriod: 0
  advanced:
    horizontalPodAutoscalerConfig:
      # KEDA's own name for it adds a prefix, which can pass the limit of 63 characters.
      name: {{ $deployment }}
      behavior:
        scaleDown: {stabilizationWindowSeconds: 0}
  triggers:
    - type: prometheus
      # With a threshold of 1, the HPA asks for as many pods as the query gives.
      metricType: AverageValue
      metadata:
        threshold: "1"
        serverAddress: {{ $keda.prometheusUrl | quote }}
        # A new gateway only repeats how many pods serve, which would stop those that are starting.
        # So it counts from two minutes on: one to start and one to measure.
        query: >-
          max(router_desired_replicas{ {{- $gateways }}, backend="{{ $name }}"}
          and on (instance)
          timestamp(process_start_time_seconds{ {{- $gateways -}} })
          - process_start_time_seconds{ {{- $gateways -}} } >= 120)
        # No data is then an error, which holds the count. By default it would read as 0.
        ignoreNullValues: "false"
        {{- range $key, $value := $keda.metadata }}
        {{ $key | quote }}: {{ include "router.text" $value }}
        {{- end }}
      {{- with $keda.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
{{- end }}
{{- end }}
