{{- $serve := .Values.serve }}
{{- if $serve.checkpoint }}
{{- if not (and .Values.claim (hasPrefix "/data/" $serve.checkpoint)) }}
  {{- fail "serve.checkpoint must be a path under /data, and claim must be the volume that holds it" }}
{{- end }}
{{- $runtime := pick .Values "compute" "isa" "device" }}
{{- if $serve.gate }}
  {{- /* The file is served with the runtime options that the recipe scored it with. */}}
  {{- $recipe := .Values.recipe | trimPrefix "\ufeff" | fromYaml }}
  {{- $gated := dict }}
  {{- range $recipe.variants }}
    {{- if and (not $gated) (eq (toString .checkpoint) $serve.checkpoint) }}{{ $gated = . }}{{ end }}
  {{- end }}
  {{- if not $gated }}
    {{- fail (printf "the recipe must be about the served file: give it a variant with `checkpoint: %s`" $serve.checkpoint) }}
  {{- end }}
  {{- $runtime = merge (dict) $gated $runtime ($recipe.eval | default dict) }}
  {{- range $option := list "isa" "device" }}
    {{- $wanted := get $runtime $option | toString }}
    {{- if not (has $wanted (list "" "auto" "scalar" "cpu" (get $.Values $option))) }}
      {{- fail (printf "the recipe runs the served file on %s, so pods must be placed for that: set %s=%s" $wanted $option $wanted) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $args := list $serve.checkpoint "--host=0.0.0.0" (printf "--port=%v" $serve.port) }}
{{- range $option := list "compute" "isa" "device" "engine" "kv_dtype" }}
  {{- with get $runtime $option }}{{ $args = append $args (printf "--%s=%v" (kebabcase $option) .) }}{{ end }}
{{- end }}
{{- $labels := dict "app.kubernetes.io/name" "woq" "app.kubernetes.io/instance" .Release.Name | toJson }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
  labels: {{ $labels }}
spec:
  replicas: {{ $serve.replicas }}
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {{ $labels }}}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: {{ quote $serve.port }}}
    spec:
      terminationGracePeriodSeconds: {{ add $serve.drainSeconds 5 }}
      {{- include "woq.pod" . | nindent 6 }}
      containers:
        - name: woq
          {{- include "woq.container" . | nindent 10 }}
          command: [woq, serve]
          args: {{ concat $args $serve.args | toStrings | toJson }}
          ports: [{name: http, containerPort: {{ $serve.port }}}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2, failureThreshold: 300}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            preStop: {exec: {command: [sleep, "5"]}} # waits for the Service to stop sending requests
          volumeMounts: [{name: data, mountPath: /data, readOnly: true}]
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: {{ quote .Values.claim }}, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{ $labels }}
spec:
  selector: {{ $labels }}
  ports: [{name: http, port: {{ $serve.port }}, targetPort: http}]
{{- end }}
