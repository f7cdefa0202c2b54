//! Classes the lines that NVIDIA's driver writes to the kernel's log, after its Xid catalog.

use crate::diagnosis::signatures::{self};
use crate::model::record::Class;
use crate::model::signature::Signature;

/// The PCI address of the GPU that a line is about, and the text after it, if it is such a line.
pub fn parse(line: &str) -> Option<(&str, &str)> {
    line.split_once("Xid (")?
        .1
        .split_once("): ")
        .map(|(address, rest)| (address.trim_start_matches("PCI:"), rest))
}

pub fn number(line: &str) -> Option<u32> {
    parse(line)?.1.split(',').next()?.trim().parse().ok()
}

/// Classifies a kernel log line. The site's own signatures take precedence. Only `Device` and `Node` take
/// hardware out of use.
pub fn class(overrides: &[Signature], line: &str) -> Class {
    if let Some(class) = signatures::overridden(overrides, line) {
        return class;
    }
    let Some((_, rest)) = parse(line) else { return Class::Watch };
    let lower = rest.to_ascii_lowercase();
    let fatal =
        lower.contains("fatal") && !lower.contains("non-fatal") && !lower.contains("nonfatal");
    if line.contains("SXid") {
        return if fatal { Class::Node } else { Class::Watch };
    }
    match number(line).unwrap_or(0) {
        13 | 31 => Class::User,
        8 | 11 | 25 | 32 | 39..=41 | 68..=72 | 75..=77 | 80 | 94 => Class::Transient,
        43 | 45 => Class::Victim,
        46 | 48 | 62 | 64 | 95 | 109 | 110 | 119 | 120 | 136 | 140 | 143 | 155 | 156 | 158 => {
            Class::Device
        }
        74 | 144..=150 if fatal => Class::Device,
        54 | 79 | 151 => Class::Node,
        // The line names the old recovery action, then the new one.
        154 => match lower.rsplit(" to ").next() {
            Some(action) if action.contains("reboot") => Class::Node,
            Some(action) if action.contains("reset") => Class::Device,
            _ => Class::Watch,
        },
        _ => Class::Watch,
    }
}

#[test]
fn lines_get_the_class_of_their_number() {
    let cases = [
        ("79, pid=1, GPU has fallen off the bus.", Class::Node),
        ("48, pid=1, An uncorrectable double bit error", Class::Device),
        ("31, pid=1, name=python, MMU Fault", Class::User),
        ("63, Row Remapper: New row marked for remapping", Class::Watch),
        ("74, NVLink: fatal error detected on link 3", Class::Device),
        ("145, RLW_REMAP Nonfatal XC0 i0 Link 00", Class::Watch),
        (
            "154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)",
            Class::Node,
        ),
        (
            "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)",
            Class::Watch,
        ),
    ];
    for (rest, expected) in cases {
        assert_eq!(class(&[], &format!("NVRM: Xid (PCI:0000:05:00): {rest}")), expected, "{rest}");
    }
    assert_eq!(
        class(&[], "nvidia-nvswitch3: SXid (PCI:0000:07:00.0): 20034, Fatal, Link 28"),
        Class::Node
    );
    let muted = [Signature {
        pattern: crate::model::signature::Pattern::Text("): 109,".into()),
        class: Class::Watch,
        hint: None,
    }];
    assert_eq!(class(&muted, "NVRM: Xid (PCI:0000:05:00): 109, Ch 8"), Class::Watch);
}
