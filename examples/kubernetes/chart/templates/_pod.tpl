{{/* The fields that the Job's pod and the server's pod share. */}}
{{- define "woq.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false # a Service named woq would set variables that start with WOQ_
securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
{{- with include "woq.nodeTerms" . | trim }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: {{- nindent 8 . }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- with .Values.tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end -}}

{{- define "woq.container" -}}
{{- $resources := deepCopy .Values.resources -}}
{{- if hasPrefix "sycl" .Values.device -}}
  {{- $resources = merge $resources (dict "limits" (dict .Values.gpuResource 1)) -}}
{{- end -}}
image: {{ quote .Values.image }}
{{- with .Values.secret }}
envFrom:
  - secretRef: {name: {{ quote . }}}
{{- end }}
resources: {{ toJson $resources }}
{{- end -}}

{{/* Renders "true" if the chart runs the recipe as a Job, and nothing if it only serves. */}}
{{- define "woq.hasJob" -}}
{{- if and .Values.serve.gate (not .Values.serve.checkpoint) -}}
  {{- fail "with serve.gate, serve.checkpoint must be set" -}}
{{- end -}}
{{- if or .Values.serve.gate (not .Values.serve.checkpoint) }}true{{ end -}}
{{- end -}}
