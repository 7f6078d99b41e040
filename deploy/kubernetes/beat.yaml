apiVersion: apps/v1
kind: Deployment
metadata: {name: beat}
spec:
  replicas: 1  # a second is harmless, so old and new may overlap
  selector:
    matchLabels: {app: beat}
  template:
    metadata:
      labels: {app: beat}
    spec:
      containers:
        - name: gpusched
          args: [beat]
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: GPUSCHED_DATABASE_URL
              valueFrom: {secretKeyRef: {name: secrets, key: GPUSCHED_DATABASE_URL}}
            - name: GPUSCHED_BROKER_URL
              valueFrom: {secretKeyRef: {name: secrets, key: GPUSCHED_BROKER_URL}}
          livenessProbe:
            exec:
              command: [sh, -c, 'find "$GPUSCHED_HOME/beat.alive" -mmin -5 | grep -q .']
            initialDelaySeconds: 120
            periodSeconds: 30
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 160Mi}
            limits: {memory: 384Mi}
