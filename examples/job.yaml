# From this directory: `remuster run job.yaml`, or with a server, `remuster submit job.yaml`.
apiVersion: remuster.dev/v1alpha1
kind: Job
metadata: {name: words}
spec:
  tasks:
    - name: worker
      replicas: 2
      command: [python, train_api.py]
      resources: {cpu: 500m, memory: 1Gi}
