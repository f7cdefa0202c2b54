# A Volcano Job. Only the annotation is remuster's: it recovers ranks inside their pods.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: ported
  annotations: {remuster.dev/recovery: "true"}
spec:
  minAvailable: 2
  policies: [{event: PodEvicted, action: RestartJob}]
  tasks:
    - name: worker
      replicas: 2
      template:
        spec:
          containers:
            - {name: main, command: [sh, -c, "echo rank $RANK of $WORLD_SIZE"]}
