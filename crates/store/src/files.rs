//! Small files that are written whole, and read from any host.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

/// Replaces a file by the `draft` that `write` makes, so that any reader finds either the old one
/// or all of the new. That survives the writer's death, but not a power cut.
pub fn replace<T>(
    path: &Path,
    draft: &Path,
    write: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<()> {
    write(draft).and_then(|_| fs::rename(draft, path)).inspect_err(|_| _ = fs::remove_file(draft))
}

/// Like [`replace`], but durable, and only the owner may read the file.
pub fn write_whole(path: &Path, write: impl FnOnce(&File) -> io::Result<()>) -> io::Result<()> {
    let (parent, draft) = (path.parent().unwrap_or(path), path.with_added_extension("new"));
    DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
    replace(path, &draft, |draft| {
        let file =
            OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(draft)?;
        write(&file).and_then(|()| file.sync_all())
    })?;
    sync_directory(parent);
    Ok(())
}

/// Syncs a directory. Errors are ignored, since some network file systems cannot do this and need not.
pub(crate) fn sync_directory(path: &Path) {
    let _ = File::open(path).and_then(|directory| directory.sync_all());
}

pub fn write_json(path: &Path, record: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(&Versioned { version: VERSION, record })?;
    write_whole(path, |mut file| file.write_all(&json))
}

/// Reads a versioned record, or returns `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    // NFS remembers that a name did not exist, until its directory is opened.
    drop(path.parent().map(fs::read_dir));
    let json = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        json => json?,
    };
    match serde_json::from_slice::<Versioned<serde_json::Value>>(&json)? {
        Versioned { version: VERSION, record } => Ok(Some(serde_json::from_value(record)?)),
        _ => Err(io::Error::other(format!("a later remuster has written {}", path.display()))),
    }
}
