apiVersion: v1
kind: Service
metadata:
  name: remuster
  namespace: {{ .Release.Namespace }}
  labels: {app.kubernetes.io/name: remuster}
spec:
  # The leader puts this label on its pod, and takes it off the others.
  selector: {app.kubernetes.io/name: remuster, remuster.dev/leader: "true"}
  ports:
    - {name: api, port: 7411, targetPort: api}
    - {name: agents, port: 7412, targetPort: agents}
    {{- if .Values.recover.enabled }}
    - {name: recover, port: 8899}
    {{- end }}
