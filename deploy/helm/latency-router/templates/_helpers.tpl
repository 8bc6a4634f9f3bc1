{{/* Short enough to take a vLLM entry's name after it. */}}
{{- define "router.name" -}}
{{- $named := contains .Chart.Name .Release.Name -}}
{{- ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) $named | trunc 47 | trimSuffix "-" -}}
{{- end }}

{{- define "router.release" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "router.selector" -}}
{{ include "router.release" . }}
app.kubernetes.io/component: gateway
{{- end }}

{{/* Takes the root, and optionally a suffix for the name, a component and more labels. */}}
{{- define "router.metadata" -}}
name: {{ include "router.name" .root }}{{ with .suffix }}-{{ . }}{{ end }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "router.release" .root | nindent 2 }}
  app.kubernetes.io/component: {{ .component | default "gateway" }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
  {{- with .labels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Prometheus's `job`. With the namespace in it, two releases never mix. */}}
{{- define "router.job" -}}
{{ .Release.Namespace }}/{{ include "router.name" . }}
{{- end }}

{{/* Not empty where replicas share a store. */}}
{{- define "router.sharedState" -}}
{{- if (.Values.config.state | default dict).url }}true{{ end -}}
{{- end }}

{{/* Not empty where the one replica keeps its ledger on a volume. */}}
{{- define "router.ownVolume" -}}
{{- if and .Values.persistence.enabled (not (include "router.sharedState" .)) }}true{{ end -}}
{{- end }}

{{/* Takes a vLLM entry, and gives its backend's `scale`. Empty unless KEDA scales it. */}}
{{- define "router.scale" -}}
{{- $given := .autoscaling | default dict -}}
{{- if and .enabled $given.enabled -}}
min: {{ dig "minReplicas" 1 $given | int }}
max: {{ int $given.maxReplicas }}
startup_s: {{ dig "startupSeconds" 300 $given | int }}
{{- end -}}
{{- end }}

{{/* The config, with a backend for each vLLM entry. What the user wrote wins. */}}
{{- define "router.config" -}}
{{- $backends := dict -}}
{{- range $name, $engine := .Values.vllm -}}
  {{- if $engine.enabled -}}
    {{- $url := printf "http://%s-%s.%s.svc:8000" (include "router.name" $) $name $.Release.Namespace -}}
    {{- $backend := dict "kind" $engine.kind "url" $url "dns" true "model" $engine.model -}}
    {{- with include "router.scale" $engine | fromYaml -}}
      {{- $_ := set $backend "scale" . -}}
    {{- end -}}
    {{- $_ := set $backends $name $backend -}}
  {{- end -}}
{{- end -}}
{{- mustMergeOverwrite (dict "backends" $backends) (deepCopy .Values.config) | toYaml -}}
{{- end }}

{{/* A value as quoted text. Helm reads numbers as floats, and `quote` gives 1800000 as 1.8e+06. */}}
{{- define "router.text" -}}
{{- if and (kindIs "float64" .) (or (ge . 9007199254740992.0) (le . -9007199254740992.0)) -}}
  {{- fail (printf "Helm has rounded the number %s. Put it in quotes." (toJson .)) -}}
{{- end -}}
{{- ternary . (toJson .) (kindIs "string" .) | quote -}}
{{- end }}

{{/* The address that pods listen on. */}}
{{- define "router.host" -}}
{{ empty .Values.ipv6 | ternary "0.0.0.0" "::" }}
{{- end }}

{{/* Takes a vLLM entry. Without these flags, vLLM drops gpt-oss's tool calls and answers 200. */}}
{{- define "router.toolFlags" -}}
{{- $flags := list -}}
{{- $given := .args | default list | join " " | replace "_" "-" -}}
{{- /* A model that is given as a path may be named only by --served-model-name. */ -}}
{{- if contains "gpt-oss" (lower (print .model " " $given)) -}}
  {{- if not (contains "enable-auto-tool-choice" $given) -}}
    {{- $flags = append $flags "--enable-auto-tool-choice" -}}
  {{- end -}}
  {{- if not (contains "--tool-call-parser" $given) -}}
    {{- $flags = append $flags "--tool-call-parser=openai" -}}
  {{- end -}}
{{- end -}}
{{- toJson $flags -}}
{{- end }}

{{/* Takes a vLLM entry. A 120b model requests each of these that the entry says nothing of. */}}
{{- define "router.engineResources" -}}
{{- $resources := deepCopy .resources -}}
{{- if contains "120b" (lower .model) -}}
  {{- $requests := $resources.requests | default dict -}}
  {{- $needs := dict "cpu" "8" "memory" "64Gi" "ephemeral-storage" (empty .cacheClaim | ternary "100Gi" "10Gi") -}}
  {{- range $name, $amount := $needs -}}
    {{- if not (or (hasKey $requests $name) (hasKey ($resources.limits | default dict) $name)) -}}
      {{- $_ := set $requests $name $amount -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $resources "requests" $requests -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}
