{{- if include "woq.hasJob" . }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ .Release.Name }}-{{ .Release.Revision }}
  {{- if .Values.serve.gate }}
  annotations: {helm.sh/hook: "pre-install,pre-upgrade"}
  {{- end }}
spec:
  backoffLimit: 0 # a gate that failed would fail again
  template:
    spec:
      restartPolicy: Never
      {{- include "woq.pod" . | nindent 6 }}
      containers:
        - name: woq
          {{- include "woq.container" . | nindent 10 }}
          command: [woq, run, /recipe/recipe.yaml, --out, /data/report]
          env:
            - {name: WOQ_CACHE_DIR, value: /data/cache}
            - {name: HF_HOME, value: /data/huggingface}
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
{{- end }}
