# Prometheus rules for a remuster server on any backend, scraped as the job `remuster`.
# A fault that is recovered from is no alert: the webhook tells of those.
groups:
  - name: remuster
    rules:
      - alert: RemusterDown
        expr: absent(up{job="remuster"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No remuster server answers
          description: Running work goes on, but nothing is recovered or started. Start the server again.
      - alert: RemusterStoreUnwritable
        expr: remuster_store_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: remuster cannot write its store
          description: New jobs are refused, and history is not kept. Free some disk space in its home.
      - alert: RemusterQueueFileBroken
        expr: remuster_queue_file_errors > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The queue file has errors
          description: The earlier queues stay in force. `remuster queues` shows the errors.
      - alert: RemusterJobFailed
        expr: increase(remuster_jobs_ended_total{phase="Failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A job has failed
          description: '`remuster jobs` names it, and `remuster report` gives the cause.'
      - alert: RemusterRecoveryStuck
        expr: remuster_jobs{phase="Restarting"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: For 15 minutes, some job has been restarting
          description: It may lack nodes. `remuster explain` says what it waits for.
      - alert: RemusterHardwareFaultBurst
        expr: sum without (kind) (increase(remuster_incidents_total{kind=~"node|device"}[15m])) > 5
        labels: {severity: warning}
        annotations:
          summary: Many nodes or devices have failed within 15 minutes
          description: Look for one cause, such as a switch or power. `remuster nodes` lists them.
      - alert: RemusterNodesOut
        expr: |
          sum without (state) (remuster_nodes{state=~"held|quarantined"})
            / sum without (state) (remuster_nodes) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the nodes are out of use'
          description: Mend them, and then run `remuster nodes release`.
      - alert: RemusterDevicesOut
        expr: remuster_devices_out > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: 'Devices out of use: {{ $value }}'
          description: '`remuster nodes` gives the evidence against each.'
      - alert: RemusterQueueBelowGuarantee
        expr: |
          remuster_queue_resources{kind="guaranteed"}
            unless ignoring (kind) (remuster_queue_resources{kind="used"}
              >= ignoring (kind) 0.5 * remuster_queue_resources{kind="guaranteed"})
            and ignoring (kind) remuster_queue_resources{kind="pending"} > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'Jobs wait in {{ $labels.queue }}, which has less than half its {{ $labels.resource }}'
          description: '`remuster explain` says why each waits.'
      - alert: RemusterServiceDown
        expr: |
          remuster_service_instances{kind="ready"} == 0
            and ignoring (kind) remuster_service_instances{kind="wanted"} > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'Stage {{ $labels.stage }} of {{ $labels.service }} has no instance'
          description: Its requests fail. `remuster report` gives the cause.
      - alert: RemusterServiceDegraded
        expr: |
          (remuster_service_instances{kind="ready"} > 0)
            < ignoring (kind) remuster_service_instances{kind="wanted"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Stage {{ $labels.stage }} of {{ $labels.service }} lacks instances'
          description: '`remuster explain` says why no other has started.'
      - alert: RemusterServiceFailsRequests
        expr: |
          sum without (router, outcome) (rate(remuster_service_requests_total{outcome=~"refused|failed|cut"}[5m]))
            / sum without (router, outcome) (rate(remuster_service_requests_total{outcome=~"answered|refused"}[5m]))
            > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.service }} fails {{ $value | humanizePercentage }} of its requests'
          description: It is overloaded, or its instances keep failing or reply with errors. See `remuster report` and `remuster logs`.
