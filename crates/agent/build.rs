//! Lists the files of the Python package, which the binary carries.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let root = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("../../python");
    println!("cargo::rerun-if-changed={}", root.display());
    let mut entries = String::new();
    for path in sources(&root.join("remuster"))? {
        let name = path.strip_prefix(&root)?;
        let name =
            if name.ends_with("_sitecustomize.py") { "sitecustomize.py".as_ref() } else { name };
        entries += &format!("({name:?}, include_str!({path:?})),\n");
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("python.rs"), format!("&[{entries}]"))?)
}

fn sources(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(directory)? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(sources(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "py") {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}
