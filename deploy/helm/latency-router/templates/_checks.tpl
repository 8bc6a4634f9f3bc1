{{/* Mistakes that would otherwise show only as a crashing pod, or as an overrun cap. */}}
{{- define "router.checks" -}}
{{- $text := include "router.config" . -}}
{{- $config := fromYaml $text -}}

{{- if not $config.backends -}}
  {{- fail "There is no backend. Add config.backends, or set vllm.gpu.enabled. See the chart's examples/." -}}
{{- end -}}

{{- if not (or $config.keys (dig "server" "allow_no_keys" false $config)) -}}
  {{- fail "With no keys, anyone in the cluster could spend your money. Add config.keys, or set config.server.allow_no_keys." -}}
{{- end -}}

{{- $several := or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) -}}
{{- if and $several (not (include "router.sharedState" .)) -}}
  {{- fail "Each replica would spend a whole cap, and miss the others' load. Set config.state.url to a Redis or Valkey server." -}}
{{- end -}}

{{- if and .Values.existingSecret .Values.secrets -}}
  {{- fail "Give either existingSecret or secrets, not both." -}}
{{- end -}}

{{- range $name, $key := $config.keys -}}
  {{- if and (kindIs "map" $key) $key.key_file -}}
    {{- if not (and $.Values.keyFilesSecret (hasPrefix "/etc/latency-router-keys/" (toString $key.key_file))) -}}
      {{- fail (printf "Nothing mounts the key_file of key %s. Name a Secret in keyFilesSecret, and write /etc/latency-router-keys/ENTRY." $name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- if not .Values.existingSecret -}}
  {{- range regexFindAll `\$\{\w+\}` $text -1 -}}
    {{- $name := trimAll "${}" . -}}
    {{- if not (or (hasKey $.Values.secrets $name) (hasKey $.Values.env $name)) -}}
      {{- fail (printf "The config uses %s, which nothing sets. Add it to secrets or env, or name an existingSecret." .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- if and .Values.monitoring.rules.enabled (not .Values.monitoring.serviceMonitor.enabled) -}}
  {{- fail "The rules read the job that the ServiceMonitor makes. Set monitoring.serviceMonitor.enabled too." -}}
{{- end -}}

{{- include "router.kedaChecks" . -}}
{{- end }}

{{/* Mistakes that would otherwise show only as a fleet that never scales. */}}
{{- define "router.kedaChecks" -}}
{{- $keda := .Values.keda | default dict -}}
{{- $backends := (include "router.config" . | fromYaml).backends -}}
{{- $mayStop := list -}}
{{- range $name, $engine := .Values.vllm -}}
  {{- with include "router.scale" $engine | fromYaml -}}
    {{- $key := printf "vllm.%s.autoscaling" $name -}}
    {{- if not .max -}}
      {{- fail (printf "Set %s.maxReplicas to the most pods that you would pay for." $key) -}}
    {{- end -}}
    {{- if gt (int .min) (int .max) -}}
      {{- fail (printf "%s.minReplicas is above its maxReplicas." $key) -}}
    {{- end -}}
    {{- $backend := dig "backends" $name dict $.Values.config | default dict -}}
    {{- if hasKey $backend "scale" -}}
      {{- fail (printf "%s sets the backend's scale, so that KEDA and the gateway agree. Remove config.backends.%s.scale." $key $name) -}}
    {{- end -}}
    {{- /* Text, such as ${PRICE}, is for the gateway to judge. */ -}}
    {{- $hourly := ($backend.price | default dict).hourly -}}
    {{- if not (and $hourly (or (kindIs "string" $hourly) (gt (float64 $hourly) 0.0))) -}}
      {{- fail (printf "%s weighs what a pod costs. Set config.backends.%s.price.hourly above 0." $key $name) -}}
    {{- end -}}
    {{- if not $keda.prometheusUrl -}}
      {{- fail (printf "%s reads the gateway's advice from Prometheus. Set keda.prometheusUrl." $key) -}}
    {{- end -}}
    {{- if not (or $.Values.monitoring.serviceMonitor.enabled $keda.selector) -}}
      {{- fail (printf "%s needs the gateway's metrics. Set monitoring.serviceMonitor.enabled, or keda.selector if you scrape them another way." $key) -}}
    {{- end -}}
    {{- if not .min -}}
      {{- $mayStop = append $mayStop $name -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- if eq (len $mayStop) (len $backends) -}}
  {{- fail (printf "With no backend running, a new gateway is never ready, so no request would start one. Set vllm.%s.autoscaling.minReplicas to 1, or add a backend to spill to." (first $mayStop)) -}}
{{- end -}}

{{- range list "threshold" "serverAddress" "query" "ignoreNullValues" -}}
  {{- if hasKey ($keda.metadata | default dict) . -}}
    {{- fail (printf "The chart sets the trigger's %s. Remove keda.metadata.%s." . .) -}}
  {{- end -}}
{{- end -}}
{{- end }}
