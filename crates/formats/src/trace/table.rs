//! The cells that matter in each row of a trace.

use std::collections::BTreeMap;

use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Problem, input};

const HINT: &str = "give it the columns node, start and end; or node, time and event";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Column {
    Node,
    Start,
    End,
    Event,
}

impl Column {
    const ALL: [Column; 4] = [Column::Node, Column::Start, Column::End, Column::Event];

    /// The column's headings, as [`simplified`] gives them. If a file has several, the earliest in this list
    /// counts.
    pub fn names(self) -> &'static [&'static str] {
        match self {
            Column::Node => &["node", "nodeid", "nodename", "host", "hostname", "server"],
            Column::Start => {
                &["start", "starttime", "timestart", "faultstart", "eventtime", "time"]
            }
            Column::End => &["end", "endtime", "timeend", "faultend", "repaired"],
            Column::Event => &["event", "eventtype"],
        }
    }

    fn among<'a>(self, headings: impl Iterator<Item = &'a str>) -> Option<usize> {
        let rank = |heading| self.names().iter().position(|name| *name == simplified(heading));
        let known = headings.enumerate().filter_map(|(at, heading)| Some((rank(heading)?, at)));
        known.min().map(|(_, at)| at)
    }
}

pub(super) struct Row {
    pub line: u64,
    cells: [Option<Box<str>>; 4],
}

impl Row {
    /// The row's cell in `column`, or `None` if the file has no such column.
    pub fn get(&self, column: Column) -> Option<&str> {
        self.cells[column as usize].as_deref().map(str::trim)
    }
}

/// Normalises a heading, so that `Node ID` and `node_id` are the same.
pub(super) fn simplified(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

pub(super) fn rows(file: &str, bytes: &[u8]) -> Result<Vec<Row>, Problem> {
    if bytes.starts_with(b"PK\x03\x04") {
        return Err(Problem::of_file(file, "it is a workbook or an archive", "save it as CSV"));
    }
    let text = input::text(file, bytes)?;
    if text.trim_start().starts_with(['[', '{']) { json(file, &text) } else { csv(file, &text) }
}

/// Returns a function from a byte offset to its line number. The offsets must not decrease.
fn line_counter(text: &str) -> impl FnMut(usize) -> u64 {
    let (mut line, mut counted) = (1, 0);
    move |offset| {
        let passed = &text.as_bytes()[std::mem::replace(&mut counted, offset)..offset];
        line += passed.iter().filter(|&&byte| byte == b'\n').count() as u64;
        line
    }
}

fn json(file: &str, text: &str) -> Result<Vec<Row>, Problem> {
    let refuse = |line, error: serde_json::Error| {
        let hint = "write an array of objects with node_id, event_time and event_type";
        let cause = error.to_string();
        let cause = cause.split(" at line ").next().unwrap_or_default();
        Problem { line: Some(line), ..Problem::of_file(file, cause, hint) }
    };
    let events: Vec<&RawValue> =
        serde_json::from_str(text).map_err(|error| refuse(error.line() as u64, error))?;
    let mut line_at = line_counter(text);
    let row = |event: &RawValue| {
        let line = line_at(event.get().as_ptr().addr() - text.as_ptr().addr());
        let fields: BTreeMap<String, Value> =
            serde_json::from_str(event.get()).map_err(|error| refuse(line, error))?;
        let cell = |column: Column| {
            Some(match fields.values().nth(column.among(fields.keys().map(String::as_str))?)? {
                Value::Null => "".into(),
                Value::String(text) => text.as_str().into(),
                other => other.to_string().into(),
            })
        };
        Ok(Row { line, cells: Column::ALL.map(cell) })
    };
    events.into_iter().map(row).collect()
}

fn csv(file: &str, text: &str) -> Result<Vec<Row>, Problem> {
    let is_filled = |cells: &csv::StringRecord| cells.iter().any(|cell| !cell.trim().is_empty());
    let records = |delimiter| {
        let mut builder = csv::ReaderBuilder::new();
        builder.delimiter(delimiter).has_headers(false).flexible(true).comment(Some(b'#'));
        // Reading cannot fail, since the text is in memory and rows may have any length.
        builder.from_reader(text.as_bytes()).into_records().flatten().filter(is_filled)
    };
    // A title, or Excel's `sep=;`, may come before the headings.
    let headed = b",;\t|".iter().find_map(|&delimiter| {
        let mut records = records(delimiter);
        let places = records.by_ref().take(10).find_map(|headings| {
            let places = Column::ALL.map(|column| column.among(headings.iter()));
            places[..2].iter().all(Option::is_some).then_some((places, headings))
        })?;
        Some((places, records))
    });
    let Some(((places, headings), records)) = headed else {
        return Err(Problem::of_file(file, "it has no headings for a node and a time", HINT));
    };
    let mut line_at = line_counter(text);
    let row = |cells: csv::StringRecord| {
        let from = cells.position().map_or(0, |position| position.byte() as usize);
        let line = line_at(text.len() - text[from..].trim_start_matches(['\r', '\n']).len());
        let refuse =
            |cause, hint| Problem { line: Some(line), ..Problem::of_file(file, cause, hint) };
        // Extra cells or an unclosed quote would silently shift or swallow other cells.
        if cells.iter().skip(headings.len()).any(|cell| !cell.trim().is_empty()) {
            let hint = "put quotes around a cell that holds a comma";
            return Err(refuse("this row has more cells than there are headings", hint));
        } else if cells.iter().any(|cell| cell.contains('\n')) && has_open_quote(text, from, &cells)
        {
            return Err(refuse("a quote in this row is never closed", "close it, or double it"));
        }
        let cell = |at: usize| cells.get(at).unwrap_or_default().into();
        Ok(Row { line, cells: places.map(|place| place.map(cell)) })
    };
    // Files that were joined repeat their headings.
    let is_heading = |cells: &csv::StringRecord| {
        cells.iter().map(simplified).eq(headings.iter().map(simplified))
    };
    let is_total = |cells: &csv::StringRecord| {
        let node = places[0].and_then(|at| cells.get(at)).map(simplified).unwrap_or_default();
        ["total", "grandtotal", "sum"].contains(&&*node)
    };
    records.filter(|cells| !is_heading(cells) && !is_total(cells)).map(row).collect()
}

/// Whether the row has an unclosed quote, after which the CSV reader takes the rest of the file for one cell.
fn has_open_quote(text: &str, from: usize, cells: &csv::StringRecord) -> bool {
    let last = cells.iter().next_back().unwrap_or_default().replace('"', "\"\"");
    last.contains('\n') && text[from..].ends_with(&last)
}
