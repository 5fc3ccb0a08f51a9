{{- $resources := deepCopy .Values.resources }}
{{- if hasPrefix "sycl" .Values.device }}
  {{- $resources = merge $resources (dict "limits" (dict .Values.gpuResource 1)) }}
{{- end }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-{{ .Release.Revision }}
spec:
  backoffLimit: 0 # a gate that failed would fail again
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      {{- with include "woq.nodeTerms" . | trim }}
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: {{- nindent 14 . }}
      {{- end }}
      {{- with .Values.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      containers:
        - name: woq
          image: {{ quote .Values.image }}
          command: [woq, run, /recipe/recipe.yaml, --out, /data/report]
          env:
            - {name: WOQ_CACHE_DIR, value: /data/cache}
            - {name: HF_HOME, value: /data/huggingface}
          {{- with .Values.secret }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: recipe, mountPath: /recipe, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - name: recipe
          configMap: {name: {{ .Release.Name }}-recipe}
        - name: data
          {{- if .Values.claim }}
          persistentVolumeClaim: {claimName: {{ quote .Values.claim }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
