//! A file's bytes, and their text, as editors really save it.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::Problem;

/// This is far more than anyone writes by hand, and small enough to parse at once.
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

/// The name that error messages give to the input that [`read`] reads.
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

pub fn decode(file: &str, bytes: &[u8]) -> Result<String, Problem> {
    check_size(file, bytes, FILE_BYTES_MAX).and_then(|()| text(file, bytes))
}

/// Decodes UTF-8, or UTF-16 after a byte order mark, and turns all line endings into LF.
pub(crate) fn text(file: &str, bytes: &[u8]) -> Result<String, Problem> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // Files that were concatenated keep their byte order marks.
    let text = text.replace("\r\n", "\n").replace("\n\u{feff}", "\n");
    let text = if text.contains('\n') { text } else { text.replace('\r', "\n") };
    // A parser may take NUL for the end, and silently lose the rest.
    match text.find(|c| c == '\0' || (is_malformed && c == char::REPLACEMENT_CHARACTER)) {
        Some(at) => Err(Problem {
            line: Some(text[..at].split('\n').count() as u64),
            ..Problem::of_file(file, "it is not UTF-8 text", "save it as UTF-8")
        }),
        None => Ok(text),
    }
}

/// The token or secret that a file's bytes hold.
pub fn secret(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.trim().to_owned()
}
