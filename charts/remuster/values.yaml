# Build it from the Dockerfile. Jobs' pods take their agent from it too, so they must be able to pull it.
image: ""
imagePullSecrets: []

# One leads, and the others stand by.
replicas: 2

# A queues.yaml, as text or as a mapping. If it is left empty, the ConfigMap is not the chart's:
# `remuster queues --apply` or kubectl makes it, and an upgrade leaves it alone.
queues: ""

# Run batch.volcano.sh Jobs. Volcano's own controller must not be running.
volcano: false
# Also place the pods that name these schedulers, such as volcano or yunikorn.
schedulerNames: []

# MindCluster's Recover protocol on port 8899, and its ConfigMaps of faults.
recover:
  enabled: false
  # A Secret with tls.crt, tls.key and ca.crt, to ask for mutual TLS. Stock clients have none.
  tlsSecret: ""
  # Further flags, such as --recover-settle=10s or --fault-code=220001002=SeparateNPU.
  flags: []

# A Secret whose `url` is told of incidents and endings. The URL itself is often a credential.
webhookSecret: ""

# For the Prometheus Operator: a ServiceMonitor, and alerts.yaml as a PrometheusRule.
monitoring:
  enabled: false
  # Those by which your Prometheus selects the two.
  labels: {}

# The groups whose members may sign in with their kubeconfig. What they can then see and do is up to
# their own roles. It lets them reach the server's API, and create CertificateSigningRequests.
signIn: [system:authenticated]

# How many ended jobs keep their reports, and failed ones the end of their output, once they are deleted.
keepReports: 1000

# The logs of pods that have gone are kept in the leader's home, within these limits.
logLimit: 16MiB
homeLogLimit: 1GiB

resources:
  requests: {cpu: 250m, memory: 256Mi}
priorityClassName: ""
nodeSelector: {}
tolerations: []
