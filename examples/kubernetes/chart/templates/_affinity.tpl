{{/* Renders nodeSelectorTerms: a node must have every label of at least one term. Empty if any node will do. */}}
{{- define "woq.nodeTerms" -}}
{{- $avx2 := list "AVX2" "FMA3" -}}
{{- $avx512 := concat $avx2 (list "AVX512F" "AVX512BW" "AVX512DQ" "AVX512VL") -}}
{{- $vnni := append $avx512 "AVX512VNNI" -}}
{{- $bf16 := append $vnni "AVX512BF16" -}}
{{- $isas := dict "" list "auto" list "scalar" list "avx2" $avx2 "avx_vnni" (append $avx2 "AVXVNNI") "avx512" $avx512
  "avx512_vnni" $vnni "avx512_bf16" $bf16 "amx" (concat $bf16 (list "AMXTILE" "AMXINT8" "AMXBF16"))
  "neon" (list "ASIMDDP") "neon_i8mm" (list "ASIMDDP" "I8MM") -}}
{{- if not (hasKey $isas .Values.isa) -}}
  {{- fail (printf "isa must be one of %s" (without (keys $isas) "" | sortAlpha | join ", ")) -}}
{{- end -}}
{{- if not (has .Values.compute (list "" "auto" "int8" "bf16" "fp32")) -}}
  {{- fail "compute must be one of auto, int8, bf16, fp32" -}}
{{- end -}}
{{- if not (regexMatch "^(|cpu|sycl(:[0-9]+)?)$" .Values.device) -}}
  {{- fail "device must be one of cpu, sycl, sycl:N" -}}
{{- end -}}
{{- $alternatives := eq .Values.compute "bf16" | ternary (list (list "AVX512BF16") (list "AMXBF16")) (list list) -}}
{{- range $alternatives -}}
  {{- $labels := list -}}
  {{- range concat (get $isas $.Values.isa) . | uniq -}}
    {{- $labels = append $labels (printf "feature.node.kubernetes.io/cpu-cpuid.%s" .) -}}
  {{- end -}}
  {{- if hasPrefix "sycl" $.Values.device -}}
    {{- $labels = append $labels "intel.feature.node.kubernetes.io/gpu" -}}
  {{- end -}}
  {{- if $labels }}
- matchExpressions:
    {{- range $labels }}
    - {key: {{ . }}, operator: In, values: ["true"]}
    {{- end }}
  {{- end -}}
{{- end -}}
{{- end -}}
