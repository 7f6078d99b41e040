# Copy secrets.env.example to secrets.env and keda.env.example to keda.env, fill them in,
# set the image and the bucket below, then: kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: gpusched
resources:
  - namespace.yaml
  - migrate.yaml
  - worker.yaml
  - autoscaling.yaml
  - beat.yaml
  - flower.yaml
  - web.yaml
images:
  # There is no public image: build deploy/Dockerfile and push it to a registry of your own.
  - name: localhost/gpusched
    newName: registry.example/your-team/gpusched
    newTag: "1"
patches:
  - path: pod.yaml
    target: {kind: Deployment|Job}
configMapGenerator:
  - name: settings
    literals:
      - GPUSCHED_STORAGE_URL=s3://YOUR_BUCKET/gpusched
      - GPUSCHED_DAILY_BUDGET_USD=20
      - GPUSCHED_MAX_CONCURRENT_JOBS=10
      - GPUSCHED_LOG_JSON=true
secretGenerator:
  - name: secrets
    envs: [secrets.env]
  - name: keda
    envs: [keda.env]
    options: {disableNameSuffixHash: true}  # kustomize cannot rename it inside KEDA's resources
