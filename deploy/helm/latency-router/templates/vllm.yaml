{{- $drain := dig "server" "drain_s" 30 .Values.config | float64 | ceil | int }}
{{- /* Longer than CoreDNS's usual 30 s cache, so the gateway has dropped a pod before it stops. */}}
{{- $stopDelay := 40 }}
{{- range $name, $engine := .Values.vllm }}
{{- if $engine.enabled }}
{{- $component := printf "vllm-%s" $name }}
{{- $metadata := include "router.metadata" (dict "root" $ "suffix" $name "component" $component) }}
{{- $selector := printf "%s\napp.kubernetes.io/component: %s" (include "router.release" $) $component }}
{{- $startupMinutes := $engine.startupMinutes | default 30 }}
{{- /*
A Deployment that KEDA scales names no count, so that an upgrade or a rollback leaves KEDA's alone.
But taking a count away resets it to 1, so one that began with a count repeats its live one.
*/}}
{{- $replicas := $engine.replicas }}
{{- $uncounted := false }}
{{- if include "router.scale" $engine }}
  {{- $live := lookup "apps/v1" "Deployment" $.Release.Namespace (fromYaml $metadata).name }}
  {{- $uncounted = or (not $live) (dig "metadata" "annotations" "latency-router/replicas" "" $live) }}
  {{- $replicas = dig "spec" "replicas" 1 $live }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
  {{- if $uncounted }}
  annotations: {latency-router/replicas: left-to-keda}
  {{- end }}
spec:
  {{- if not $uncounted }}
  replicas: {{ int $replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ add (mul $startupMinutes 60) 600 }}
  strategy:
    # There is seldom a spare accelerator for an extra pod.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
  template:
    metadata:
      labels:
        {{- $selector | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      # A Service named vllm would set VLLM_PORT, which vLLM reads.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add $stopDelay $drain 10 }}
      containers:
        - name: vllm
          image: {{ $engine.image | quote }}
          command: [vllm, serve]
          args:
            - {{ $engine.model | quote }}
            - "--host={{ include "router.host" $ }}"
            - --port=8000
            - --shutdown-timeout={{ $drain }}
            {{- range concat (include "router.toolFlags" $engine | fromJsonArray) ($engine.args | default list) }}
            - {{ include "router.text" . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ $.Values.existingSecret | default (include "router.name" $) | quote }}
                  key: HF_TOKEN
                  optional: true
            {{- range $variable, $value := mustMergeOverwrite (dict "VLLM_NO_USAGE_STATS" "1") ($engine.env | default dict) }}
            - {name: {{ $variable | quote }}, value: {{ include "router.text" $value }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: {{ mul $startupMinutes 6 }}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, "{{ $stopDelay }}"]}
          resources:
            {{- include "router.engineResources" $engine | nindent 12 }}
          volumeMounts:
            - {name: cache, mountPath: /root/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: cache
          {{- with $engine.cacheClaim }}
          persistentVolumeClaim: {claimName: {{ . | quote }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: shared-memory
          emptyDir: {medium: Memory}
      nodeSelector: {{ $engine.nodeSelector | default dict | toJson }}
      tolerations: {{ $engine.tolerations | default list | toJson }}
---
# Headless: its DNS record lists the ready pods, and the gateway chooses among them.
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
{{- if $.Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
{{- end }}
{{- end }}
{{- end }}
