{{- $name := printf "%s-agent" (include "warpwatch.name" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
---
# To find a pod's owner. An agent can read an object only by its name, and cannot list any.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}-{{ .Release.Namespace }}
rules:
  - { apiGroups: [""], resources: [pods], verbs: [get] }
  - { apiGroups: [apps], resources: [replicasets], verbs: [get] }
  - { apiGroups: [batch], resources: [jobs], verbs: [get] }
  - { apiGroups: [ray.io], resources: [rayclusters], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}-{{ .Release.Namespace }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-{{ .Release.Namespace }} }
subjects: [{ kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }} }]
