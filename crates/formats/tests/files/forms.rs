//! The forms in which files arrive, and the bounds on them.

use remuster_core::model::manifest::Value;
use remuster_formats::{FILE_BYTES_MAX, Problem};

use super::*;

const PLAIN: &str = "\
apiVersion: remuster.dev/v1alpha1
kind: Job
metadata:
  name: j
spec:
  preemptable: false
  tasks:
    - name: w
      replicas: 2
      command: |
        echo café
";

const JSON: &str = "{\n\t\"apiVersion\":\t\"remuster.dev\\/v1alpha1\", \"kind\": \"Job\",
\t\"metadata\": {\"name\": \"j\", \"namespace\": null},
\t\"spec\": {\"preemptable\":\tfalse, \"tasks\": [
\t\t{\"name\":\"w\",\"replicas\":\t2.0,\"command\":\"echo caf\\u00e9\\n\"}]}\n}\n";

#[test]
fn every_ordinary_form_gives_the_same_job() {
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let bom = format!("\u{feff}{PLAIN}");
    let exported =
        "  uid: u\n  creationTimestamp: null\n  managedFields: [{fieldsV1: {f:spec: {.: {}}}}]
  annotations: {kubectl.kubernetes.io/last-applied-configuration: '{}'}
status: {state: {phase: Running}}\nspec:";
    let forms: [(&str, Vec<u8>); 12] = [
        ("CRLF", PLAIN.replace('\n', "\r\n").into()),
        ("BOM", bom.clone().into()),
        ("UTF-16LE", utf16(&bom, u16::to_le_bytes)),
        ("UTF-16BE", utf16(&bom, u16::to_be_bytes)),
        ("JSON", JSON.into()),
        ("JSON array", format!("[{JSON}]").into()),
        ("List", format!("{{\"kind\": \"List\", \"items\": [{JSON}]}}").into()),
        ("quotes", PLAIN.replace(": 2", ": '2'").replace("false", "\"false\"").into()),
        ("nulls", format!("{PLAIN}      env:\n      args: ~\n  queue: null\n").into()),
        ("empty documents", format!("---\n# none\n---\n{PLAIN}...\n---\n").into()),
        ("kubectl get", PLAIN.replace("spec:", exported).into()),
        ("merge", PLAIN.replace("- name: w", "- <<: [{name: w, replicas: 9}, {name: x}]").into()),
    ];
    for (name, bytes) in forms {
        assert_eq!(accepted(bytes), accepted(PLAIN), "{name}");
    }
}

#[test]
fn text_is_kept_as_written() {
    let text = remuster("", "args: [1.10, 007, no, 1e3, 'null'], env: {A: 0x10, B: on, C: }");
    let container = manifest(text).tasks.remove(0).pod.containers.remove(0);
    assert_eq!(container.command, ["x", "1.10", "007", "no", "1e3", "null"]);
    let values: Vec<_> = container.env.into_iter().map(|(_, value)| value).collect();
    assert_eq!(values, ["0x10", "on", ""].map(|text| Value::Text(text.into())));
}

#[test]
fn tasks_can_share_an_anchor() {
    let spec =
        "spec:\n  tasks:\n  - &a {name: a, replicas: 3, command: [x]}\n  - {<<: *a, name: b}";
    let job = manifest(format!("{REMUSTER}metadata: {{name: j}}\n{spec}"));
    assert_eq!((&*job.tasks[1].name, job.replicas()), ("b", 6));
}

#[test]
fn other_kinds_are_skipped_and_named() {
    let other = "apiVersion: batch/v1\nkind: Job\nmetadata: {name: web}\n";
    let jobs = accepted(format!("{PLAIN}---\n{other}---\n{}", PLAIN.replace("name: j", "name: k")));
    assert_eq!(jobs.jobs.len(), 2);
    assert_only(&jobs.warnings, "job.yaml:13: the Job `web` (batch/v1) is skipped");
    assert_only(&errors(other), "holds no job");
}

#[test]
fn what_is_not_a_tree_of_modest_size_is_refused() {
    let level = |n: usize| format!("a{}: &a{0} [{}]\n", n + 1, format!("*a{n}, ").repeat(9));
    let cases: [(Vec<u8>, &str); 20] = [
        ("# none".into(), "it is empty"),
        (PLAIN.replace("kind: ", "kind:\u{a0}").into(), ":2: a no-break space"),
        (format!("```yaml\n{PLAIN}```").into(), "remove any ```"),
        (
            format!("{PLAIN}---\napiVersion: v1\nkind: Priorityclass").into(),
            "mean `PriorityClass`?",
        ),
        ("#".repeat(FILE_BYTES_MAX + 1).into(), "limit of 1 MiB"),
        ("[".repeat(100_000).into(), "nested more than"),
        ("- ".repeat(100_000).into(), "nested more than"),
        (
            format!("a0: &a0 []\n{}", (0..40).map(level).collect::<String>()).into(),
            "aliases expand",
        ),
        (
            format!("a: &a {0}{1}\nb: {0}*a{1}", "[".repeat(60), "]".repeat(60)).into(),
            ":2: it is nested",
        ),
        (format!("// note\n{JSON}").into(), "start comments with #"),
        ("a: &a [*a]".into(), "inside its own anchor"),
        ("a: *b".into(), "define the anchor"),
        ("<<: 1".into(), "merges only mappings"),
        (format!("{PLAIN}      replicas: 3").into(), ":12: spec.tasks[0].replicas: the key"),
        ("a:\n\tb: 1".into(), "not tabs"),
        ("a: {{ name }}".into(), "fill it in first"),
        ("a: !Ref b".into(), "the tag `!Ref`"),
        (b"a: 1\nb: caf\xe9".into(), ":2: it is not UTF-8"),
        (format!("{PLAIN}\0").into(), ":12: it is not UTF-8"),
        ("print('hello')".into(), "not a Kubernetes object"),
    ];
    for (bytes, expected) in cases {
        assert_only(&errors(bytes), expected);
    }
}

#[test]
fn all_errors_come_at_once_in_order_of_line() {
    let text =
        PLAIN.replace(": 2", ": two").replace("preemptable", "preemptible").replace(": j", ": J");
    let errors = errors(text);
    let places: Vec<_> = errors.iter().map(|error| (error.line, &*error.field)).collect();
    let replicas = "spec.tasks[0].replicas";
    assert_eq!(
        places,
        [(Some(4), "metadata.name"), (Some(6), "spec.preemptible"), (Some(9), replicas)]
    );
    assert_eq!(
        errors[2].to_string(),
        format!("job.yaml:9: {replicas}: `two` is not a valid number")
    );
    let json = serde_json::to_string(&errors).unwrap();
    assert_eq!(serde_json::from_str::<Vec<Problem>>(&json).unwrap(), errors);
}

#[test]
fn errors_are_bounded_and_printable() {
    let keys: String =
        (0..5000).map(|n| format!("\"\\e\\n{n}{}\": 1, ", "x".repeat(150))).collect();
    let errors = errors(remuster(&keys, ""));
    assert_eq!(errors.len(), 31);
    assert_eq!(errors[30].cause, "further errors are not shown");
    for line in errors.iter().map(Problem::to_string) {
        assert!(line.len() < 250 && !line.contains(char::is_control), "{line}");
    }
}
