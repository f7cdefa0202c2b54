//! Jobs and incidents for a terminal.

use remuster_core::Time;
use remuster_core::model::record::Incident;
use remuster_core::model::resources::Resources;
use remuster_core::text::one_line;
pub use remuster_core::wording::*;

pub fn local_time(time: Time) -> String {
    let timestamp = jiff::Timestamp::from_millisecond(time.0.cast_signed()).unwrap_or_default();
    timestamp.to_zoned(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn resources(amounts: &Resources) -> String {
    if amounts.is_empty() { "-".into() } else { amounts.to_string() }
}

pub fn incident(incident: &Incident, detail_lines_max: usize) -> Vec<String> {
    let mut lines = vec![format!("{}. {}", incident.number, incident.headline())];
    let node = incident.node.as_ref().map(|node| format!(" on {node}")).unwrap_or_default();
    let (time, attempt) = (local_time(incident.at_ms), incident.attempt);
    lines.push(format!(
        "   fault:   {} ({}) in attempt {attempt}{node} at {time}",
        incident.kind, incident.class
    ));
    if !incident.victims.is_empty() {
        let noun = if incident.victims.len() == 1 { "rank" } else { "ranks" };
        lines.push(format!("   victims: {noun} {}", ranges(&incident.victims)));
    }
    let cost = if incident.charged { "; used a retry" } else { "" };
    let tried = incident.tried.iter();
    lines.extend(
        tried.map(|tried| format!("   failed:  {}: {}", tried.strategy, clip(&tried.error))),
    );
    lines.push(format!("   remedy:  {}{cost}", remedy(incident)));
    let phases: Vec<String> =
        incident.phases_ms.iter().map(|(phase, &ms)| format!("{phase} {}", span(ms))).collect();
    lines.extend((!phases.is_empty()).then(|| format!("   time:    {}", phases.join(", "))));
    lines.extend((incident.lost_gpu_ms > 0).then(|| format!("   cost:    {}", gpu_cost(incident))));
    lines.extend(incident.inexact.iter().map(|note| format!("   inexact: {}", clip(note))));
    let detail: Vec<&str> = incident.detail.iter().flat_map(|detail| detail.lines()).collect();
    let skipped = detail.len().saturating_sub(detail_lines_max);
    if skipped > 0 {
        lines.push(format!("   | ({skipped} lines before)"));
    }
    lines.extend(detail[skipped..].iter().map(|line| format!("   | {}", clip(line))));
    lines.extend(incident.hint.iter().map(|hint| format!("   hint:    {hint}")));
    lines
}

fn clip(line: &str) -> String {
    remuster_core::text::clipped(line, 400)
}

/// Aligns the columns of `rows`, and leaves out those that have only `-` under their heading.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(|cell| one_line(cell))).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        (row.iter().zip(widths).enumerate())
            .filter(|&(column, _)| {
                rows.len() == 1 || rows[1..].iter().any(|row| row[column] != "-")
            })
            .map(|(_, cell)| cell)
            .map(|(cell, width)| format!("{cell:width$}"))
            .collect::<Vec<_>>()
            .join("  ")
    };
    rows.iter().map(|row| line(row).trim_end().to_owned()).collect()
}
