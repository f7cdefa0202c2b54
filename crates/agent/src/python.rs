//! The Python package, carried in the binary so that it is there however remuster was installed.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Each file's path and text, as `build.rs` has listed them.
const FILES: &[(&str, &str)] = include!(concat!(env!("OUT_DIR"), "/python.rs"));

/// Unpacks the package below `parent`, unless it is there, and returns its entry for `PYTHONPATH`.
/// The directory is named by its content, so that different versions can run side by side.
pub fn unpack(parent: &Path, unique: &str) -> io::Result<PathBuf> {
    let mut hasher = DefaultHasher::new();
    FILES.hash(&mut hasher);
    let directory = parent.join(format!("{:016x}", hasher.finish()));
    for &(name, text) in FILES {
        let path = directory.join(name);
        if !path.metadata().is_ok_and(|metadata| metadata.len() == text.len() as u64) {
            fs::create_dir_all(path.parent().unwrap_or(&directory))?;
            remuster_store::replace(&path, &directory.join(unique), |draft| {
                fs::write(draft, text)
            })?;
        }
    }
    Ok(directory)
}

/// The variables that make a Python process load the package in `role`. It removes them again.
pub(crate) fn shim(python_path: &OsStr, role: String) -> [(&'static str, OsString); 2] {
    let mut path = python_path.to_owned();
    if let Some(rest) = env::var_os("PYTHONPATH").filter(|rest| !rest.is_empty()) {
        path.push(":");
        path.push(rest);
    }
    [("PYTHONPATH", path), ("REMUSTER_SHIM", role.into())]
}
