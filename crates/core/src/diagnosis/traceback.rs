//! Finds the Python traceback at the end of a rank's standard error.

/// The line that opens a traceback. Agents note when it passes.
pub const HEADER: &str = "Traceback (most recent call last):";

const CHAINED: [&str; 2] = [
    "During handling of the above exception, another exception occurred:",
    "The above exception was the direct cause of the following exception:",
];

/// The most lines that are kept of one message. NCCL and CUDA errors run to several.
const MESSAGE_LINES_MAX: usize = 12;
/// If more lines than this follow a traceback, the program handled the exception and continued.
const TRAILING_LINES_MAX: usize = 100;

pub(super) struct Traceback {
    pub text: String,
    /// Each exception of the chain with its message, the original one first.
    pub messages: Vec<String>,
}

/// The lines of `output` as a terminal would leave them, without PyTorch's `[rank2]: ` prefix.
pub(super) fn lines(output: &str) -> impl DoubleEndedIterator<Item = &str> {
    output.lines().map(|line| {
        let line = line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or("");
        let prefixed = line.strip_prefix("[rank").and_then(|rest| rest.split_once("]:"));
        match prefixed {
            Some((number, rest)) if number.parse::<u32>().is_ok() => {
                rest.strip_prefix(' ').unwrap_or(rest)
            }
            _ => line,
        }
    })
}

pub(super) fn last(stderr: &str) -> Option<Traceback> {
    let lines: Vec<&str> = lines(stderr).collect();
    let previous = |index: usize| lines[..index].iter().rfind(|line| !line.is_empty()).copied();
    // A DataLoader error quotes its worker's "Original Traceback", which is part of the message.
    let is_header =
        |index: usize| lines[index].ends_with(HEADER) && !lines[index].starts_with("Original ");
    // Python reports errors from destructors and exit handlers after the one that mattered.
    let ignored = |index| previous(index).is_some_and(|line| line.starts_with("Exception ignored"));

    let mut headers = Vec::new();
    for index in (0..lines.len()).rev().filter(|&index| is_header(index) && !ignored(index)) {
        headers.insert(0, index);
        if !previous(index).is_some_and(|line| CHAINED.contains(&line)) {
            break;
        }
    }

    let mut messages = Vec::new();
    let mut end = 0;
    for &header in &headers {
        let first = (header + 1..lines.len()).find(|&i| names_exception(lines[i]))?;
        // The worker's traceback may be long, and may have empty lines. Its own error comes last.
        let mut last = first;
        while is_from_worker(lines[last]) {
            let Some(next) = (last + 1..lines.len()).find(|&i| names_exception(lines[i])) else {
                break;
            };
            last = next;
        }
        let length = lines[last..]
            .iter()
            .take(MESSAGE_LINES_MAX)
            .take_while(|line| !line.is_empty() && !starts_other_report(line))
            .count()
            .max(1);
        end = last + length;
        messages.push(lines[last..end].join("\n"));
    }
    let start = *headers.first()?;
    let text = [&[HEADER], &lines[start + 1..end]].concat().join("\n");
    (lines.len() - end <= TRAILING_LINES_MAX).then_some(Traceback { text, messages })
}

/// What follows the last traceback, or all of `stderr` if it has none.
pub(super) fn after_last(stderr: &str) -> String {
    let lines: Vec<&str> = lines(stderr).collect();
    let Some(header) = lines.iter().rposition(|line| line.ends_with(HEADER)) else {
        return stderr.to_owned();
    };
    let rest = lines[header + 1..].iter().skip_while(|line| !names_exception(line)).skip(1);
    rest.copied().collect::<Vec<_>>().join("\n")
}

pub(super) fn headline(message: &str) -> &str {
    message.lines().next().unwrap_or_default()
}

/// Whether the line is how PyTorch passes on an error of a loader's worker or thread.
fn is_from_worker(line: &str) -> bool {
    line.contains(": Caught ")
        && (line.contains(" in DataLoader worker") || line.contains(" in pin memory thread"))
}

fn names_exception(line: &str) -> bool {
    let name = line.split(':').next().unwrap_or("");
    name.starts_with(|c: char| c.is_alphabetic() || c == '_')
        && name.chars().all(|c| c.is_alphanumeric() || "_.<>".contains(c))
}

fn starts_other_report(line: &str) -> bool {
    ["Exception ignored", "[W", "terminate called"].iter().any(|start| line.starts_with(start))
}
