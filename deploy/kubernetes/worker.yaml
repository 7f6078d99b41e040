apiVersion: apps/v1
kind: Deployment
metadata: {name: worker}
spec:
  # autoscaling.yaml sets the number of replicas.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      terminationGracePeriodSeconds: 300  # a transfer that is cut short is begun again elsewhere
      containers:
        - name: gpusched
          args: [worker]
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: secrets}
          startupProbe:
            exec: &alive
              command: [sh, -c, 'find "$GPUSCHED_HOME/worker.alive" -mmin -2 | grep -q .']
            periodSeconds: 3
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe: {exec: *alive, periodSeconds: 30, timeoutSeconds: 5}
          resources:
            requests: {cpu: 500m, memory: 384Mi}
            limits: {memory: 2Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: worker}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: worker}
