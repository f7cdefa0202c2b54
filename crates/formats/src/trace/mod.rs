//! Traces of node faults: a JSON array of events, or a table as a spreadsheet saves it.
//!
//! Both become rows of named cells. A row is a whole fault, with its start and end, or one event.

mod moment;
mod table;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::Path;
use std::time::Duration;

use remuster_core::model::trace::{FAULTS_MAX, Fault, NODES_MAX, Trace};

use self::moment::Moments;
use self::table::{Column, Row};
use crate::wording::quoted;
use crate::{Problem, input};

const BYTES_MAX: usize = 64 << 20;
const SPAN_MAX: Duration = Duration::from_secs(20 * 366 * 86_400);

/// Reads a trace, from standard input for `-`. If it gives no ends, each fault is repaired after `repair`.
pub fn read(path: &Path, repair: Duration) -> Result<Trace, Problem> {
    parse(&input::file_name(path), &input::read_up_to(path, BYTES_MAX)?, repair)
}

pub fn parse(file: &str, bytes: &[u8], repair: Duration) -> Result<Trace, Problem> {
    let rows = table::rows(file, bytes)?;
    let times = rows.iter().flat_map(|row| [row.get(Column::Start), row.get(Column::End)]);
    let mut moments = Moments::new(times.flatten());
    let mut numbers = HashMap::new();
    let mut events = Vec::new();
    for row in &rows {
        let refuse = |column, cause: String, hint: &str| row.problem(file, column, cause, hint);
        let given = |column| {
            let cell = row.get(column).filter(|cell| !cell.is_empty());
            cell.ok_or_else(|| {
                refuse(column, "it is missing".into(), "fill it in, or drop the row")
            })
        };
        let mut time = |column| {
            let cell = given(column)?;
            let cause = || format!("cannot read {} as a time", quoted(cell));
            moments.read(cell).map_err(|hint| refuse(column, cause(), hint))
        };
        let count = numbers.len() as u32;
        let node = *numbers.entry(given(Column::Node)?).or_insert(count);
        let at = time(Column::Start)?;
        let event = match (row.get(Column::Event), row.get(Column::End)) {
            (Some(_), None) => kind(given(Column::Event)?)
                .map_err(|cause| refuse(Column::Event, cause, "write fault_start or fault_end"))?,
            (_, None) => Event::Whole(Some(at.saturating_add(repair))),
            // Slurm writes `Unknown` as the end for a node that is still down.
            (_, Some("" | "Unknown")) => Event::Whole(None),
            (_, Some(_)) => Event::Whole(Some(time(Column::End)?)),
        };
        if matches!(event, Event::Whole(Some(end)) if end < at) {
            let cause = "the fault ends before it starts".into();
            return Err(refuse(Column::End, cause, "give the time of the repair, not its length"));
        }
        events.push((at, node, event));
    }
    let guesses_ends = rows.iter().all(|row| row.get(Column::End).is_none());
    assemble(file, events, numbers.len(), guesses_ends, moments.are_dates())
}

#[derive(Clone, Copy)]
enum Event {
    Start,
    End,
    /// A whole fault with its end, which is `None` if it was never repaired.
    Whole(Option<Duration>),
}

fn kind(cell: &str) -> Result<Event, String> {
    match table::simplified(cell).as_str() {
        "faultstart" | "start" | "down" | "fault" => Ok(Event::Start),
        "faultend" | "end" | "up" | "repair" => Ok(Event::End),
        _ => Err(format!("{} is no kind of event", quoted(cell))),
    }
}

fn assemble(
    file: &str,
    mut events: Vec<(Duration, u32, Event)>,
    nodes: usize,
    guesses_ends: bool,
    are_dates: bool,
) -> Result<Trace, Problem> {
    // Events of one instant keep their order, since a fault may last no time.
    events.sort_by_key(|&(at, ..)| at);
    let end_of = |&(at, _, event): &(Duration, u32, Event)| match event {
        Event::Whole(Some(end)) if !guesses_ends => end,
        _ => at,
    };
    let (Some(&(first, ..)), Some(last)) = (events.first(), events.iter().map(end_of).max()) else {
        return Err(Problem::of_file(file, "it has no faults", "give a row for each fault"));
    };
    // Numbers that begin far from 0 are a spreadsheet's dates, or count from something else.
    let origin = if are_dates || first > Duration::from_secs(3650 * 86_400) {
        first
    } else {
        Duration::ZERO
    };
    let (mut faults, mut open) = (Vec::new(), BTreeMap::<u32, VecDeque<usize>>::new());
    for (at, node, event) in events {
        let (at, open) = (at - origin, open.entry(node).or_default());
        match event {
            Event::Whole(end) => {
                faults.push(Fault { node, at, repaired_at: end.map(|end| end - origin) })
            }
            Event::Start => {
                open.push_back(faults.len());
                faults.push(Fault { node, at, repaired_at: None });
            }
            Event::End => match open.pop_front() {
                Some(index) => faults[index].repaired_at = Some(at),
                // An end with no start means that the node was down when the trace began.
                None => faults.push(Fault { node, at: Duration::ZERO, repaired_at: Some(at) }),
            },
        }
    }
    let span = last - origin;
    let excess = [
        (nodes > NODES_MAX as usize, format!("it has more than {NODES_MAX} nodes")),
        (faults.len() > FAULTS_MAX, format!("it has more than {FAULTS_MAX} faults")),
        (span > SPAN_MAX, "it lasts for more than 20 years".into()),
    ];
    match excess.into_iter().find(|(exceeds, _)| *exceeds) {
        Some((_, cause)) => {
            let hint = "replay a part of it; bare numbers are days, so write seconds as 90s";
            Err(Problem::of_file(file, cause, hint))
        }
        None => Ok(Trace { nodes: nodes as u32, span, faults }),
    }
}

impl Row {
    fn problem(&self, file: &str, column: Column, cause: String, hint: &str) -> Problem {
        let field = column.names()[0].to_owned();
        Problem { line: Some(self.line), field, ..Problem::of_file(file, cause, hint) }
    }
}
