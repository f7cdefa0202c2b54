apiVersion: apps/v1
kind: Deployment
metadata:
  name: remuster
  namespace: {{ .Release.Namespace }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: remuster}
  template:
    metadata:
      labels: {app.kubernetes.io/name: remuster}
    spec:
      serviceAccountName: remuster
      # Links would set REMUSTER_* variables.
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: remuster}
      securityContext:
        runAsNonRoot: true
        {{- /* OpenShift chooses the user, and refuses any other. */}}
        {{- if not (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
        runAsUser: 65532
        runAsGroup: 65532
        {{- end }}
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: {{ required "set `image` to one that is built from the Dockerfile" .Values.image | quote }}
          command: [remuster, server, --backend=kubernetes]
          args:
            - "--listen=[::]:7411"
            - --namespace={{ .Release.Namespace }}
            - --advertise=remuster.{{ .Release.Namespace }}.svc:7412
            - {{ printf "--agent-image=%s" .Values.image | quote }}
            - --keep-reports={{ int .Values.keepReports }}
            - --log-limit={{ .Values.logLimit }}
            - --home-log-limit={{ .Values.homeLogLimit }}
            {{- range .Values.schedulerNames }}
            - {{ printf "--scheduler-name=%s" . | quote }}
            {{- end }}
            {{- if .Values.volcano }}
            - --volcano
            {{- end }}
            {{- if .Values.recover.enabled }}
            - "--recover-listen=[::]:8899"
            {{- if .Values.recover.tlsSecret }}
            - --recover-tls=/tls
            {{- end }}
            {{- range .Values.recover.flags }}
            - {{ quote . }}
            {{- end }}
            {{- end }}
          env:
            - {name: REMUSTER_HOME, value: /state/home}
            - {name: REMUSTER_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: REMUSTER_POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- with .Values.webhookSecret }}
            - {name: REMUSTER_WEBHOOK, valueFrom: {secretKeyRef: {name: {{ quote . }}, key: url}}}
            {{- end }}
          ports:
            - {name: api, containerPort: 7411}
            - {name: agents, containerPort: 7412}
          # A home that cannot be written must not take the agents' Service away, as /readyz would.
          readinessProbe:
            httpGet: {path: /healthz, port: api}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 10
          # An engine that hangs, or whose home cannot be written, makes way for the standby.
          livenessProbe:
            httpGet: {path: /readyz, port: api}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            {{- if .Values.recover.tlsSecret }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
      volumes:
        # Only a copy: what recovery needs is in the cluster.
        - {name: state, emptyDir: {}}
        {{- with .Values.recover.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
