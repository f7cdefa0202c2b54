//! Damaged input is read or refused, and what is read is what was written.

use std::time::Duration;

use remuster_formats::{Problem, job, quantity, queues, resource_file, trace};

fn assert_presentable(problems: &[Problem]) {
    assert!(!problems.is_empty());
    for problem in problems {
        assert!(!problem.cause.is_empty() && !problem.hint.is_empty(), "{problem:?}");
        assert!(!format!("{problem}{}", problem.hint).contains(char::is_control), "{problem:?}");
    }
}

#[test]
fn fuzz_amounts_against_floating_point() {
    let samples = ["1.5Gi", "500m", "129e6", "0.001Ei", "12", "1.25E-2", "+7k", "3.000Ti", "9n"];
    let binary =
        (1..).zip(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|(n, unit)| (unit, 1024f64.powi(n)));
    let decimal = (-3..).zip(["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]);
    let units: Vec<_> = binary.chain(decimal.map(|(n, unit)| (unit, 1000f64.powi(n)))).collect();
    remuster_fuzz::text(20_000, &samples, |text| {
        let Ok(bytes) = quantity::amount("memory", text) else { return };
        let scaled = |(unit, scale): &(&str, f64)| {
            Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * scale)
        };
        let meant = units.iter().find_map(scaled).expect("it is a number");
        assert!((bytes as f64 - meant).abs() <= 1.0 + meant * 1e-12, "{bytes} for {meant}");
    });
}

#[test]
fn fuzz_durations_sizes_and_resources() {
    let samples = ["1h30m", "1.5 s", "500ms", "64MB", "1.5GiB", "cpu=500m,memory=8Gi,a.b/c=2"];
    remuster_fuzz::text(20_000, &samples, |text| {
        if let Ok(duration) = quantity::duration(text) {
            let again = quantity::duration(&format!("{}ms", duration.as_millis())).unwrap();
            assert!(again.abs_diff(duration) <= Duration::from_millis(1));
        }
        assert_ne!(quantity::size(text), Ok(u64::MAX), "it has overflowed");
        if let Ok(resources) = quantity::resources(text) {
            assert!(resources.iter().all(|(name, amount)| !name.is_empty() && amount < 1 << 63));
        }
    });
}

#[test]
fn fuzz_job_files() {
    let samples = [
        include_str!("../../../../examples/job.yaml").into(),
        include_str!("../../../../examples/cluster-job.yaml").into(),
        include_str!("../../../../examples/service.yaml").into(),
        super::volcano("minAvailable: 2, plugins: {pytorch: [--port=1], env: []}", "replicas: 2"),
        super::remuster("recovery: &r {spares: 1, lease: 5s}, x: *r", "resources: {cpu: 1}"),
    ];
    remuster_fuzz::bytes(2000, &samples, |bytes| match job::parse("f", bytes) {
        Ok(read) => assert!(!read.jobs.is_empty()),
        Err(problems) => assert_presentable(&problems),
    });
}

#[test]
fn fuzz_queue_files_and_resource_files() {
    let samples = [
        "partitions:\n- name: default\n  placementrules: [{name: tag, value: namespace, create: true}]\n  \
         queues:\n  - name: root\n    submitacl: 'a,b c'\n    queues:\n    - name: q\n      \
         resources: {guaranteed: {vcore: 2, memory: 1G}, max: {vcore: 4}}\n      \
         limits: [{users: [a], maxapplications: 2}]\n      properties: {priority.offset: '5'}\n",
        r#"{"cluster": [{"cluster_nodes": [{"node_id": 0, "ipaddr": "127.0.0.1", "is_local": true,
            "item_list": [{"item_id": 0}, {"item_id": 1}]}]}]}"#,
    ];
    remuster_fuzz::bytes(2000, &samples, |bytes| {
        let refusals = [queues::parse("f", bytes).err(), resource_file::parse("f", bytes).err()];
        refusals.iter().flatten().for_each(|problems| assert_presentable(problems));
    });
}

#[test]
fn fuzz_traces() {
    let samples = [
        "node,start,end\na,0.5,1\n\"b\",2h,\n",
        "Host;Time;Event\r\na;3/30/2024 1:05 PM;down\r\na;2024-04-01T10:00:00Z;up\r\n",
        r#"[{"node_id": "a", "event_time": 3.5, "event_type": "fault_start"}]"#,
    ];
    remuster_fuzz::bytes(5000, &samples, |bytes| match trace::parse("f", bytes, Duration::ZERO) {
        Ok(trace) => assert!(trace.faults.iter().all(|fault| {
            let is_in_order =
                fault.repaired_at.is_none_or(|at| (fault.at..=trace.span).contains(&at));
            fault.node < trace.nodes && fault.at <= trace.span && is_in_order
        })),
        Err(problem) => assert_presentable(&[problem]),
    });
}
