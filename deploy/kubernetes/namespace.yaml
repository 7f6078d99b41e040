apiVersion: v1
kind: Namespace
metadata:
  name: gpusched
  labels: {pod-security.kubernetes.io/enforce: restricted}
