use remuster_core::Time;
use remuster_core::health::reported::Level;
use remuster_core::model::record::Strategy::{Dump, Exit, Retry};
use serde_json::{Value, json};

use super::*;

fn terms_of(labels: Value, annotations: Value, wait: Option<&str>) -> Option<Terms> {
    let read = |value| serde_json::from_value::<Labels>(value).unwrap();
    terms(&read(labels), &read(annotations), wait)
}

#[test]
fn a_job_takes_part_as_far_as_its_labels_ask() {
    let list = json!({STRATEGIES: "dump , retry,,hot-switch,other,dump"});
    let own = terms_of(json!({ENABLE: "on"}), list.clone(), None).unwrap();
    assert_eq!((own.strategies, own.reschedules), (vec![Retry, Dump, Exit], false));
    assert_eq!(terms_of(json!({ENABLE: "off"}), list.clone(), None), None);
    let labels = json!({"subHealthyStrategy": "hotSwitch", "fault-scheduling": "grace"});
    let own = terms_of(labels, list, None).unwrap();
    assert_eq!((own.recovers, own.can_switch, own.reschedules), (false, false, true));

    let cases =
        [("30", 30, 20), ("29", 270, 19), ("3601", 270, 20), ("9", 270, 20), ("x", 270, 20)];
    for (text, replacement, shrink) in cases {
        let notes = json!({"wait-reschedule-timeout": text});
        let own = terms_of(json!({ENABLE: "on"}), notes, Some(text)).unwrap();
        let found = (own.replacement_timeout.as_secs(), own.shrink_after.as_secs());
        assert_eq!(found, (replacement, shrink), "{text}");
    }
}

fn read(kind: usize, text: &str) -> Result<Vec<(Option<String>, Level, String)>, String> {
    let all = nodes::KINDS[kind].3(text, Time(1 << 50))?;
    Ok(all.into_iter().map(|own| (own.device, own.level, own.code)).collect())
}

#[test]
fn device_info_is_believed_only_with_its_check_code() {
    let codes = json!({"A": {"fault_level": "RestartBusiness"}, "B": {"fault_time": 7}});
    let faults = json!([
        {"npu_name": "Ascend910-3", "fault_level": "SeparateNPU", "fault_time_and_level_map": codes},
        {"npu_name": "Ascend910-4", "fault_code": "a \" b", "fault_level": "NotHandleFault"},
    ]);
    let info = json!({"UpdateTime": 1, "DeviceList": {
        "huawei.com/Ascend910-Fault": faults.to_string(),
        "huawei.com/Ascend910-Unhealthy": "Ascend910-3,Ascend910-5",
    }});
    let digest = ring::digest::digest(&ring::digest::SHA256, info.to_string().as_bytes());
    let code: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    let map = json!({"DeviceInfo": info, "SuperPodID": -1, "CheckCode": code});
    let expected = [
        ("3", Level::RestartBusiness, "A"),
        ("3", Level::Separate, "B"),
        ("4", Level::NotHandle, "a \" b"),
        ("5", Level::Separate, ""),
    ];
    let expected = expected.map(|(id, level, code)| (Some(id.into()), level, code.into()));
    for text in [format!("{map}"), format!("{map:#}").replace('\n', "\r\n")] {
        assert_eq!(read(0, &text).unwrap(), expected);
        assert!(read(0, &text.replace("910-5", "910-6")).unwrap_err().contains("CheckCode"));
    }
}

#[test]
fn node_info_is_of_the_whole_node() {
    let text = |status| {
        let parts = json!([{"DeviceType": "PSU", "FaultCode": ["1", "2"]}, {"FaultCode": null}]);
        json!({"NodeInfo": {"NodeStatus": status, "FaultDevList": parts}}).to_string()
    };
    assert_eq!(read(1, &text("Healthy")), Ok(vec![]));
    assert_eq!(read(1, &text("UnHealthy")), Ok(vec![(None, Level::Separate, "1,2".into())]));
    assert_eq!(read(1, &text("Fine")), Err("`Fine` is no NodeStatus".into()));
}
