//! Kubeflow's PyTorchJobs, and the sizes that Kubernetes can hold.

use remuster_formats::job::{Parsed, Target, parse_for};

const ROLES: &str = "
    Worker:
      replicas: 3
      template:
        spec:
          containers:
            - {name: proxy, image: p}
            - {name: pytorch, image: i, command: [torchrun, t.py], env: [{name: A, value: 1}]}
    Master:
      restartPolicy: OnFailure
      template: {spec: {containers: [{name: pytorch, image: i, command: [torchrun, t.py]}]}}";

fn read(text: &str) -> Result<Parsed, String> {
    let read = parse_for(Target::Kubernetes, "f", text.as_bytes());
    read.map(|mut file| file.jobs.remove(0)).map_err(|problems| problems[0].to_string())
}

fn pytorch_job(roles: &str, rest: &str) -> String {
    format!(
        "apiVersion: kubeflow.org/v1\nkind: PyTorchJob\nmetadata: {{name: j}}\nspec:\n  pytorchReplicaSpecs:{roles}\n  {rest}"
    )
}

#[test]
fn a_pytorch_job_becomes_a_job_with_recovery_that_reads_the_same_again() {
    let policies = "runPolicy: {backoffLimit: 7, schedulingPolicy: {queue: q}}\n  nprocPerNode: 8";
    let Parsed { manifest, object, .. } = read(&pytorch_job(ROLES, policies)).unwrap();
    let tasks = manifest.tasks.iter().map(|task| (&*task.name, task.replicas));
    assert_eq!(Vec::from_iter(tasks), [("master", 1), ("worker", 3)]);
    assert_eq!(manifest.recovery.as_ref().unwrap().policy.restarts_max, Some(7));
    assert_eq!(manifest.scheduling.queue.as_deref(), Some("q"));
    let worker = &object["spec"]["tasks"][1]["template"]["spec"];
    assert_eq!(worker["initContainers"][0]["restartPolicy"], "Always");
    let env = worker["containers"][0]["env"].as_array().unwrap();
    let value = |name| &env.iter().find(|own| own["name"] == name).unwrap()["value"];
    assert_eq!(["PET_NPROC_PER_NODE", "PET_NNODES", "A"].map(value), ["8", "4", "1"]);
    assert_eq!(read(&object.to_string()).unwrap().manifest, manifest);
}

#[test]
fn a_fault_of_a_pytorch_job_is_reported_where_it_is_in_the_file() {
    for (text, expected) in [
        (
            pytorch_job(&ROLES.replace("Master", "Mastr"), ""),
            "f:13: spec.pytorchReplicaSpecs.Mastr: unknown role",
        ),
        (
            pytorch_job(&ROLES.replace("env:", "envv:"), ""),
            "f:12: spec.pytorchReplicaSpecs.Worker.template.spec.containers[1].envv",
        ),
        (
            pytorch_job(ROLES, "elasticPolicy: {minReplicas: 9}"),
            "f:16: spec.elasticPolicy.minReplicas: 9 is more",
        ),
        (pytorch_job(ROLES, "runPolicy: {suspend: true}"), "f:16: spec.runPolicy.suspend"),
    ] {
        let error = read(&text).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_job_that_kubernetes_could_not_hold_is_refused() {
    let job = |replicas, rest| {
        let spec = format!(
            "{{tasks: [{{name: worker, replicas: {replicas}, image: i, command: [t]}}], {rest}}}"
        );
        read(&format!(
            "apiVersion: remuster.dev/v1alpha1\nkind: Job\nmetadata: {{name: pretrain-70b}}\nspec: {spec}"
        ))
    };
    assert!(job(4096, "recovery: true").is_ok());
    assert!(job(6000, "recovery: true").unwrap_err().contains("can keep track of"));
    assert!(job(4096, "plugins: {svc: []}").unwrap_err().contains("VC_WORKER_HOSTS"));
    assert!(job(4096, "plugins: {svc: [--inject-hosts-env=false]}").is_ok());
}
