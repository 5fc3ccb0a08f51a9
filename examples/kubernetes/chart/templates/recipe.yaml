{{- if include "woq.hasJob" . }}
{{- $eval := (fromYaml .Values.recipe).eval }}
{{- if not (kindIs "map" $eval) }}
  {{- fail "recipe must be a woq recipe's YAML, with an eval section" }}
{{- end }}
{{- range $option := list "compute" "isa" "device" }}
  {{- with get $.Values $option }}
    {{- $_ := set $eval $option . }}
  {{- end }}
{{- end }}
{{- /* All but `eval` is merged in as it was written, since sorting a matrix's keys would rename its variants. */}}
{{- $text := .Values.recipe | trimPrefix "\ufeff" | replace "\r\n" "\n" }}
{{- $rest := regexReplaceAll "(?m)^(---|\\.\\.\\.)\\s*$" $text "" | indent 2 }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-recipe
  {{- if .Values.serve.gate }}
  annotations: {helm.sh/hook: "pre-install,pre-upgrade", helm.sh/hook-weight: "-1"}
  {{- end }}
data:
  recipe.yaml: {{ printf "<<:\n%s\neval: %s\n" $rest (toJson $eval) | toJson }}
  {{- with .Values.lock }}
  recipe.lock: {{ toJson . }}
  {{- end }}
{{- end }}
