//! Reads a YAML or JSON file as editors really save it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

/// Far more than anyone writes by hand, and small enough to parse at once.
const FILE_BYTES_MAX: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct FileError {
    pub path: PathBuf,
    pub problem: String,
}

/// Every document of the file. An empty one counts as none.
pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>, FileError> {
    let fail = |problem: String| FileError { path: path.to_owned(), problem };
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))
        .map_err(|error| fail(error.to_string()))?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(fail("it is larger than the limit of 1 MiB".into()));
    }
    let text = decode(&bytes).ok_or_else(|| fail("it is not text; save it as UTF-8".into()))?;
    serde_saphyr::from_multiple(&text).map_err(|error| fail(error.to_string()))
}

/// Windows PowerShell saves UTF-16 with a byte order mark, and Notepad may add one to UTF-8.
fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = rest.as_chunks();
        let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| odd.is_empty())
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).ok(),
    }
}
