//! The Python package, carried in the binary so that it is there however remuster was installed.

use std::ffi::{OsStr, OsString};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::{env, fs, io};

macro_rules! source {
    ($path:literal) => {
        ($path, include_str!(concat!("../../../python/", $path)))
    };
}

const FILES: &[(&str, &str)] = &[
    ("sitecustomize.py", source!("remuster/_sitecustomize.py").1),
    source!("remuster/__init__.py"),
    source!("remuster/_imports.py"),
    source!("remuster/_rank.py"),
    source!("remuster/_training/__init__.py"),
    source!("remuster/_training/agreement.py"),
    source!("remuster/_training/api.py"),
    source!("remuster/_training/checkpoint/__init__.py"),
    source!("remuster/_training/checkpoint/directory.py"),
    source!("remuster/_training/checkpoint/layouts.py"),
    source!("remuster/_training/checkpoint/reader.py"),
    source!("remuster/_training/checkpoint/writer.py"),
    source!("remuster/_training/errors.py"),
    source!("remuster/_training/generators.py"),
    source!("remuster/_training/group.py"),
    source!("remuster/_training/holdings.py"),
    source!("remuster/_training/link.py"),
    source!("remuster/_training/loop.py"),
    source!("remuster/_training/marks.py"),
    source!("remuster/_training/packing.py"),
    source!("remuster/_training/parallel.py"),
    source!("remuster/_training/parts.py"),
    source!("remuster/_training/pitfalls.py"),
    source!("remuster/_training/position.py"),
    source!("remuster/_training/progress.py"),
    source!("remuster/_training/records.py"),
    source!("remuster/_training/restoring.py"),
    source!("remuster/_training/sampler.py"),
    source!("remuster/_training/saving.py"),
    source!("remuster/_training/session.py"),
    source!("remuster/_training/state.py"),
    source!("remuster/_training/store.py"),
    source!("remuster/_training/transfer.py"),
    source!("remuster/_warm/__init__.py"),
    source!("remuster/_warm/preload.py"),
    source!("remuster/_warm/server.py"),
    source!("remuster/_warm/shelf.py"),
    source!("remuster/_warm/standby.py"),
    source!("remuster/_warm/watches.py"),
];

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
