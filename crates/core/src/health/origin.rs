//! What has put a node or a device in its state, and so what can take it out again.

#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    /// A job has recorded a fault with this reason.
    Fault(String),
    /// The monitor of this name has reported a fault.
    Monitor(String),
    /// The cluster has found this condition on the node.
    Condition(String),
    /// A user has quarantined it.
    Person,
    /// The resource file no longer lists it.
    Absence,
    Release,
}

impl Origin {
    /// Infers the origin from the reason, for entries of format 1, which did not store it.
    pub(super) fn of_format_1(reason: &str) -> Origin {
        let reason = reason.trim_end_matches(" (kept in use, as too many nodes are out already)");
        let monitor =
            reason.rsplit_once(" (reported by ").and_then(|(_, rest)| rest.strip_suffix(')'));
        match (reason, monitor) {
            ("released", _) => Origin::Release,
            ("no longer in the resource file", _) => Origin::Absence,
            (_, Some(monitor)) => Origin::Monitor(monitor.into()),
            _ if reason.starts_with("its condition ") => Origin::Condition(reason.into()),
            _ => Origin::Fault(reason.into()),
        }
    }
}

stored! {
    enum Origin {
        "Fault" => Fault(String),
        "Monitor" => Monitor(String),
        "Condition" => Condition(String),
        "Person" => Person,
        "Absence" => Absence,
        "Release" => Release,
    }
}

#[test]
fn an_entry_of_format_1_has_the_origin_that_its_reason_shows() {
    let kept = " (kept in use, as too many nodes are out already)";
    let cases = [
        ("released".into(), Origin::Release),
        ("no longer in the resource file".into(), Origin::Absence),
        (
            format!("SeparateNPU 80E01801 (reported by noded){kept}"),
            Origin::Monitor("noded".into()),
        ),
        (
            "its condition GpuUnhealthy is True".into(),
            Origin::Condition("its condition GpuUnhealthy is True".into()),
        ),
        (format!("lost: its agent died{kept}"), Origin::Fault("lost: its agent died".into())),
    ];
    for (reason, origin) in cases {
        assert_eq!(Origin::of_format_1(&reason), origin);
    }
}
