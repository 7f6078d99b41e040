# Until this has run, new workers exit and are restarted, while the old ones stay up.
apiVersion: batch/v1
kind: Job
metadata: {name: migrate}
spec:
  backoffLimit: 10
  ttlSecondsAfterFinished: 60  # a Job cannot be changed, so it makes way for the next version's
  template:
    spec:
      restartPolicy: OnFailure
      containers:
        - name: gpusched
          args: [migrate]
          env:
            - name: GPUSCHED_DATABASE_URL
              valueFrom: {secretKeyRef: {name: secrets, key: GPUSCHED_DATABASE_URL}}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
