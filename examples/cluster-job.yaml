# Two nodes of 8 GPUs and a parked spare, in an image that knows nothing of remuster.
apiVersion: remuster.dev/v1alpha1
kind: Job
metadata: {name: pretrain}
spec:
  recovery: {spares: 1}
  tasks:
    - name: worker
      replicas: 2
      image: registry.example.com/team/trainer:1
      command: [torchrun, --nproc-per-node=8, train.py]
      resources: {nvidia.com/gpu: 8}
