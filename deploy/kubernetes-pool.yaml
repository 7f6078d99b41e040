# The rights that a Kubernetes pool needs: kubectl apply -f deploy/kubernetes-pool.yaml
# Jobs get a namespace of their own, since whoever can create pods can read its secrets.
apiVersion: v1
kind: Namespace
metadata: {name: gpusched-jobs}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: gpusched, namespace: gpusched-jobs}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: gpusched, namespace: gpusched-jobs}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, get, list, delete]
  - apiGroups: [""]
    resources: [pods/exec, pods/portforward]  # the second is only for `gpusched forward`
    verbs: [create, get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: gpusched, namespace: gpusched-jobs}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpusched}
subjects:
  - {kind: ServiceAccount, name: gpusched, namespace: gpusched-jobs}
---
# The rest finds the GPU models. A pool that sets gpu_label and gpus does without it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: gpusched-nodes}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: gpusched-nodes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpusched-nodes}
subjects:
  - {kind: ServiceAccount, name: gpusched, namespace: gpusched-jobs}
