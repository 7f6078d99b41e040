apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 1
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - name: gpusched
          args: [web, --address=0.0.0.0, --port=8265]
          ports: [{name: http, containerPort: 8265}]
          envFrom:
            - configMapRef: {name: settings}
            - secretRef: {name: secrets}  # the API calls the markets for `offers` and `prices`
          readinessProbe: {httpGet: {path: /healthz, port: http}, timeoutSeconds: 10}
          livenessProbe: {tcpSocket: {port: http}, initialDelaySeconds: 60}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 768Mi}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec:
  selector: {app: web}
  ports: [{name: http, port: 8265, targetPort: http}]
