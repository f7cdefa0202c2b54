//! A file's bytes, and their text, as editors really save it.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::Problem;

/// Far more than anyone writes by hand, and small enough to parse at once.
pub const FILE_BYTES_MAX: usize = 1 << 20;

/// Reads a file, or standard input for `-`.
pub fn read(path: impl AsRef<Path>) -> Result<Vec<u8>, Problem> {
    read_up_to(path.as_ref(), FILE_BYTES_MAX)
}

pub(crate) fn read_up_to(path: &Path, bytes_max: usize) -> Result<Vec<u8>, Problem> {
    match path == Path::new("-") {
        true => bounded(&file_name(path), Ok(io::stdin().lock()), bytes_max),
        false => bounded(&file_name(path), File::open(path), bytes_max),
    }
}

/// What problems call the input that [`read`] reads.
pub fn file_name(path: impl AsRef<Path>) -> String {
    match path.as_ref() {
        path if path == Path::new("-") => "<stdin>".into(),
        path => path.display().to_string(),
    }
}

pub(crate) fn read_file(path: &Path) -> Result<Vec<u8>, Problem> {
    bounded(&path.display().to_string(), File::open(path), FILE_BYTES_MAX)
}

fn bounded(
    file: &str,
    source: io::Result<impl Read>,
    bytes_max: usize,
) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    source
        .and_then(|source| source.take(bytes_max as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Problem::of_file(file, error.to_string(), "name a file you can read"))?;
    check_size(file, &bytes, bytes_max)?;
    Ok(bytes)
}

fn check_size(file: &str, bytes: &[u8], bytes_max: usize) -> Result<(), Problem> {
    if bytes.len() <= bytes_max {
        return Ok(());
    }
    let hint = "split it, and keep scripts and data in files of their own";
    Err(Problem::of_file(
        file,
        format!("it is larger than the limit of {} MiB", bytes_max >> 20),
        hint,
    ))
}

pub fn decode<'a>(file: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>, Problem> {
    check_size(file, bytes, FILE_BYTES_MAX).and_then(|()| text(file, bytes))
}

/// Windows PowerShell saves UTF-16 with a byte order mark, and Notepad may add one to UTF-8.
pub(crate) fn text<'a>(file: &str, bytes: &'a [u8]) -> Result<Cow<'a, str>, Problem> {
    let not_text = |line: Option<usize>| Problem {
        line: line.map(|line| line as u64),
        ..Problem::of_file(file, "it is not UTF-8 or UTF-16 text", "save it as UTF-8")
    };
    let line_after = |before: &[u8]| Some(before.split(|&byte| byte == b'\n').count());
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        let text = String::from_utf16(&units).ok().filter(|_| odd.is_empty());
        text.map(Cow::Owned).ok_or_else(|| not_text(None))
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] | rest @ [1..=127, 0, 1..=127, 0, ..] => {
            utf16(rest, u16::from_le_bytes)?
        }
        [0xfe, 0xff, rest @ ..] | rest @ [0, 1..=127, 0, 1..=127, ..] => {
            utf16(rest, u16::from_be_bytes)?
        }
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => Cow::Borrowed(
            str::from_utf8(rest)
                .map_err(|error| not_text(line_after(&rest[..error.valid_up_to()])))?,
        ),
    };
    // A parser may take NUL for the end, and silently lose the rest.
    match text.find('\0') {
        Some(at) => Err(not_text(line_after(&text.as_bytes()[..at]))),
        None => Ok(text),
    }
}
