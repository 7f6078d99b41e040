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
          env:  # no market's key, since it never calls one
            - name: GPUSCHED_DATABASE_URL
              valueFrom: {secretKeyRef: {name: secrets, key: GPUSCHED_DATABASE_URL}}
            - name: GPUSCHED_BROKER_URL
              valueFrom: {secretKeyRef: {name: secrets, key: GPUSCHED_BROKER_URL}}
            - name: GPUSCHED_WEB_BASIC_AUTH
              valueFrom: {secretKeyRef: {name: secrets, key: GPUSCHED_WEB_BASIC_AUTH}}
            - name: AWS_ACCESS_KEY_ID
              valueFrom: {secretKeyRef: {name: secrets, key: AWS_ACCESS_KEY_ID, optional: true}}
            - name: AWS_SECRET_ACCESS_KEY
              valueFrom: {secretKeyRef: {name: secrets, key: AWS_SECRET_ACCESS_KEY, optional: true}}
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
