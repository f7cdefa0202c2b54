apiVersion: v1
kind: ServiceAccount
metadata:
  name: remuster
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: remuster
rules:
  # Jobs and services, and what they are made of. No Secret can be read.
  - {apiGroups: [remuster.dev], resources: [jobs, modelservices], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [remuster.dev], resources: [jobs/status, modelservices/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [services], verbs: [get, create, delete]}
  - {apiGroups: [""], resources: [configmaps], verbs: [create, patch]}
  - {apiGroups: [""], resources: [secrets, events], verbs: [create]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [list, watch, create]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [create, patch]}
  # Scheduling, and the taint of a quarantine.
  - {apiGroups: [""], resources: [pods/binding], verbs: [create]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [persistentvolumes, namespaces, resourcequotas], verbs: [list, watch]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch, patch]}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups/status], verbs: [patch]}
  # For the gang size that a pod's owner is annotated with.
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch]}
  # Who a caller is, and what that caller may do.
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [get, delete]}
  {{- if .Values.recover.enabled }}
  # The marks of a recovery, and the ConfigMaps of faults.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  {{- end }}
  {{- if .Values.volcano }}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [list, watch, delete]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs/status], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: remuster
  namespace: {{ .Release.Namespace }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [remuster], verbs: [get, patch]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [remuster], verbs: [get]}
  # The queues, and the reports of ended jobs.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, watch, delete]}
  # For the leader's label.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
---
# To see whether the kubelet lives on a node where an agent has fallen silent.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: remuster
  namespace: kube-node-lease
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
{{- range $namespace := list "" .Release.Namespace "kube-node-lease" }}
{{- $role := ternary "ClusterRole" "Role" (empty $namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $role }}Binding
metadata:
  name: remuster
  {{- with $namespace }}
  namespace: {{ . }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $role }}, name: remuster}
subjects:
  - {kind: ServiceAccount, name: remuster, namespace: {{ $.Release.Namespace }}}
{{- end }}
---
# Whoever may edit or view a namespace's workloads may do so with these, but not write their status.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: remuster-edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - {apiGroups: [remuster.dev], resources: [jobs, modelservices], verbs: [create, update, patch, delete, deletecollection]}
  - {apiGroups: [remuster.dev], resources: [modelservices/scale], verbs: [get, update, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: remuster-view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - {apiGroups: [remuster.dev], resources: [jobs, modelservices], verbs: [get, list, watch]}
