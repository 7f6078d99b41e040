# Needs KEDA. Without it, drop this file from kustomization.yaml and scale the workers by hand.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker}
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 2  # never 0: only a worker ends a machine that is billing
  maxReplicaCount: 8  # each may open 20 connections to PostgreSQL
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: {stabilizationWindowSeconds: 600}
  triggers:
    - type: redis
      metadata: {listName: gpusched, listLength: "50", enableTLS: "false"}
      authenticationRef: {name: redis}
    - type: redis
      metadata: {listName: gpusched.transfer, listLength: "20", enableTLS: "false"}
      authenticationRef: {name: redis}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {name: redis}
spec:
  secretTargetRef:
    - {parameter: address, name: keda, key: REDIS_ADDRESS}
    - {parameter: password, name: keda, key: REDIS_PASSWORD}
