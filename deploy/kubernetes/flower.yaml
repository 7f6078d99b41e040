apiVersion: apps/v1
kind: Deployment
metadata: {name: flower}
spec:
  replicas: 1
  selector:
    matchLabels: {app: flower}
  template:
    metadata:
      labels: {app: flower}
    spec:
      containers:
        - name: gpusched
          args: [flower, --address=0.0.0.0, --port=5555]
          ports: [{name: http, containerPort: 5555}]
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: GPUSCHED_BROKER_URL
              valueFrom: {secretKeyRef: {name: secrets, key: GPUSCHED_BROKER_URL}}
            - name: FLOWER_BASIC_AUTH
              valueFrom: {secretKeyRef: {name: secrets, key: FLOWER_BASIC_AUTH}}
          readinessProbe: {httpGet: {path: /healthcheck, port: http}, timeoutSeconds: 10}
          livenessProbe: {tcpSocket: {port: http}, initialDelaySeconds: 60}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 768Mi}
---
apiVersion: v1
kind: Service
metadata: {name: flower}
spec:
  selector: {app: flower}
  ports: [{name: http, port: 5555, targetPort: http}]
