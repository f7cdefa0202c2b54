//! Names that Kubernetes would take, so that one file runs on every backend.

use remuster_core::model::manifest::Manifest;

use crate::wording::quoted;
use crate::yaml::Field;

/// A pod's name is also its host name, which is a DNS label.
pub const POD_NAME_CHARS_MAX: usize = 63;

/// Whether `<job>-<task>-<index>` is short enough for the last of these replicas.
pub fn pod_name_fits(job: &str, task: &str, replicas: u32) -> bool {
    let digits = replicas.saturating_sub(1).checked_ilog10().unwrap_or(0) as usize + 1;
    job.len() + task.len() + digits + 2 <= POD_NAME_CHARS_MAX
}

/// Whether the job would be valid under another name.
pub fn can_be_named(name: &str, job: &Manifest) -> bool {
    name.split('.').all(is_label)
        && job.tasks.iter().all(|task| pod_name_fits(name, &task.name, task.replicas))
}

fn is_label(text: &str) -> bool {
    (1..=POD_NAME_CHARS_MAX).contains(&text.len())
        && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        && !text.starts_with('-')
        && !text.ends_with('-')
}

fn checked(field: Field, is_valid: impl Fn(&str) -> bool) -> Option<String> {
    let text = field.filled()?;
    if !is_valid(text) {
        let mended = text.trim().to_ascii_lowercase().replace(['_', ' ', '.'], "-");
        let mut hint =
            format!("use up to {POD_NAME_CHARS_MAX} lower-case letters, digits and inner hyphens");
        if is_valid(&mended) {
            hint += &format!(", as in `{mended}`");
        }
        field.error(format!("{} is not a valid name", quoted(text)), hint);
    }
    Some(text.to_owned())
}

pub fn label(field: Field) -> Option<String> {
    checked(field, is_label)
}

pub fn job(field: Field) -> Option<String> {
    checked(field, |text| text.split('.').all(is_label))
}

/// The start of a job's name, which may end in a hyphen.
pub fn prefix(field: Field) -> Option<String> {
    checked(field, |text| format!("{text}x").split('.').all(is_label))
}
