{{- with .Values.queues }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: remuster-queues
  namespace: {{ $.Release.Namespace }}
data:
  queues.yaml: {{ if kindIs "string" . }}{{ quote . }}{{ else }}{{ toYaml . | quote }}{{ end }}
{{- end }}
