# The API server records who has created a CertificateSigningRequest, which is how the command line
# shows who its user is. Nobody approves or signs these, and the server deletes them at once.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: remuster-sign-in
rules:
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: remuster-sign-in
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["remuster:api"], verbs: [get, create, update, delete]}
{{- range $role := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: remuster-sign-in
  {{- if eq $role "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: remuster-sign-in}
subjects:
  {{- range $.Values.signIn }}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: {{ quote . }}}
  {{- end }}
{{- end }}
