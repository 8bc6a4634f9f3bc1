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
{{- end }}
