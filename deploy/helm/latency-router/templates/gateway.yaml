{{- $name := include "router.name" . }}
{{- $config := .Values.config }}
{{- $drain := dig "server" "drain_s" 30 $config | float64 | ceil }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "router.metadata" (dict "root" .) | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    {{- if include "router.ownVolume" . }}
    # The ledger takes one writer.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "router.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "router.selector" . | nindent 8 }}
        {{- with .Values.podLabels }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      annotations:
        # Of what a reload cannot change, so that a change to it replaces the pods.
        checksum/start-up: {{ list .Values.secrets $config.server $config.state (dig "limits" "reader_stall_s" "" $config) | toJson | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .Values.stopDelaySeconds $drain 10 }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, "--host={{ include "router.host" . }}", --port=8080, --config=/etc/latency-router/config.yaml]
          ports:
            - {name: http, containerPort: 8080}
          {{- with .Values.env }}
          env:
            {{- range $variable, $value := . }}
            - {name: {{ $variable | quote }}, value: {{ include "router.text" $value }}}
            {{- end }}
          {{- end }}
          {{- if or .Values.existingSecret .Values.secrets }}
          envFrom:
            - secretRef: {name: {{ .Values.existingSecret | default $name | quote }}}
          {{- end }}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          # Patient: a restart cuts every open stream.
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ include "router.text" .Values.stopDelaySeconds }}]}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/latency-router, readOnly: true}
            - {name: state, mountPath: /var/lib/latency-router}
            - {name: tmp, mountPath: /tmp}
            {{- if .Values.keyFilesSecret }}
            # The whole Secret, as Kubernetes never updates a subPath.
            - {name: keys, mountPath: /etc/latency-router-keys, readOnly: true}
            {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
        - name: state
          {{- if include "router.ownVolume" . }}
          persistentVolumeClaim: {claimName: {{ $name }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.keyFilesSecret }}
        - name: keys
          secret: {secretName: {{ . | quote }}}
        {{- end }}
      topologySpreadConstraints:
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "router.selector" $ | nindent 14 }}
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ . | quote }}
        {{- end }}
      {{- end }}
      {{- pick .Values "nodeSelector" "tolerations" "affinity" | toYaml | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "router.metadata" (dict "root" .) | nindent 2 }}
  annotations:
    {{- toYaml .Values.service.annotations | nindent 4 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "router.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "router.metadata" (dict "root" .) | nindent 2 }}
  annotations:
    {{- toYaml .Values.serviceAccount.annotations | nindent 4 }}
{{- if include "router.ownVolume" . }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "router.metadata" (dict "root" .) | nindent 2 }}
  annotations:
    # The ledger outlives the release.
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.persistence.size | quote }}}
{{- end }}
