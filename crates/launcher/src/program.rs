//! Works out what to run, and finds the mistakes that would make every rank fail.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use remuster_agent::config::Program;
use rustix::fs::{Access, access};

use crate::error::{Error, Result};
use remuster_core::model::launch::{LaunchSpec, RankCount, Work};

/// Returns the program to run, and the reason if it cannot start warm.
pub fn resolve(spec: &LaunchSpec) -> Result<(Program, Option<String>)> {
    let (script, arguments) = (&spec.command[0], &spec.command[1..]);
    if spec.work == Work::Container {
        return as_written(script, arguments, !spec.ranks.warm);
    }
    // torchrun's parser swallows a `--` that directly follows the script.
    let arguments = arguments.strip_prefix(&["--".into()]).unwrap_or(arguments).to_vec();
    if spec.work == Work::Program {
        check_executable(script)?;
        let program = Program { executable: script.clone(), leading: Vec::new(), arguments };
        return Ok((program, Some("--no-python runs a program that remuster cannot fork".into())));
    }

    let theirs = spec
        .ranks
        .interpreter
        .clone()
        .map(PathBuf::from)
        .filter(|_| variable("PYTHON_EXEC").is_none());
    let python = theirs.map_or_else(interpreter, Ok)?;
    let leading = if spec.work == Work::Module {
        check_module(&python, script)?;
        vec!["-u".into(), "-m".into(), script.clone()]
    } else {
        check_script(Path::new(script))?;
        vec!["-u".into(), script.clone()]
    };
    let cold_reason = if !spec.ranks.warm {
        Some("--no-warm is set".into())
    } else if variable("PYTHON_EXEC").is_some() && !is_plain_python(&python) {
        Some("PYTHON_EXEC names a wrapper, which must run for each rank".into())
    } else {
        None
    };
    Ok((Program { executable: python.into(), leading, arguments }, cold_reason))
}

/// Resolves a container's command. It starts warm if it is Python with a script or a module.
fn as_written(
    executable: &OsStr,
    words: &[OsString],
    no_warm: bool,
) -> Result<(Program, Option<String>)> {
    let path = on_path(executable).ok_or_else(|| {
        Error::input(
            format!("cannot run the program {}", executable.display()),
            "check its path, and the PATH of the server or the image",
        )
    })?;
    let is_python = path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"python"));
    let own = words.strip_prefix(&["-u".into()]).unwrap_or(words);
    let script = match own {
        [flag, _, ..] if is_python && flag == "-m" => &own[..2],
        [script, ..] if is_python && !script.as_bytes().starts_with(b"-") => {
            check_script(script.as_ref())?;
            &own[..1]
        }
        _ => {
            let program = Program {
                executable: executable.into(),
                leading: words.to_vec(),
                arguments: Vec::new(),
            };
            return Ok((
                program,
                Some("its command is not `python SCRIPT`, so remuster cannot fork it".into()),
            ));
        }
    };
    // A container's arguments are not templates, so `$` is escaped.
    let escape = |word: &OsString| OsString::from(word.to_string_lossy().replace('$', "$$"));
    let arguments = own[script.len()..].iter().map(escape).collect();
    let leading = [&["-u".into()], script].concat();
    let cold_reason = no_warm.then(|| "recovery.warm is false".into());
    Ok((Program { executable: path.into(), leading, arguments }, cold_reason))
}

/// The number of ranks on this machine. In an allocation, the default is one for each GPU.
pub fn ranks(spec: &LaunchSpec, is_allocated: bool) -> Result<u32> {
    let gpus = remuster_slurm::Allocation::gpus().filter(|_| is_allocated);
    spec.ranks.count.as_ref().map_or(Ok(gpus.unwrap_or(1)), rank_count)
}

fn rank_count(count: &RankCount) -> Result<u32> {
    let cpus = || rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count());
    let accelerators = [
        "/dev/nvidiactl",
        "/dev/kfd",
        "/dev/dri",
        "/dev/accel",
        "/dev/dxg",
        "/dev/davinci_manager",
    ];
    let kind = match count {
        RankCount::Exactly(count) => return Ok(*count),
        RankCount::Cpus => return Ok(cpus()),
        RankCount::Devices(kind) => kind.as_str(),
    };
    // Only torch knows which devices it can use, but asking takes seconds.
    let devices = if accelerators.iter().any(|path| Path::new(path).exists()) {
        let backend = match kind {
            "auto" => "getattr(torch, 'accelerator', torch.cuda)",
            "gpu" => "torch.cuda",
            _ => "torch.xpu",
        };
        let output =
            ask(&interpreter()?, &format!("import torch; print({backend}.device_count())"), &[]);
        output.and_then(|text| text.lines().last()?.parse().ok()).unwrap_or(0)
    } else {
        0
    };
    match (devices, kind) {
        (0, "auto") => Ok(cpus()),
        (0, _) => Err(Error::input(
            format!("--nproc-per-node {kind} found no such device that torch can use"),
            "check the driver and CUDA_VISIBLE_DEVICES, or give a number",
        )),
        _ => Ok(devices),
    }
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

pub fn on_path(name: &OsStr) -> Option<PathBuf> {
    if name.as_bytes().contains(&b'/') {
        return Some(PathBuf::from(name)).filter(|path| is_executable(path));
    }
    env::split_paths(&env::var_os("PATH")?)
        .map(|directory| directory.join(name))
        .find(|path| is_executable(path))
}

/// Finds the Python for the ranks. torchrun uses the one that it was installed with, but remuster may have
/// been installed with none, or in an environment of its own. So it prefers a likely one that has torch.
pub fn interpreter() -> Result<PathBuf> {
    if let Some(name) = variable("PYTHON_EXEC") {
        let cause = format!("PYTHON_EXEC is {}, which is not a program", name.display());
        return on_path(&name)
            .ok_or_else(|| Error::input(cause, "set it to a Python interpreter, or unset it"));
    }
    let names = ["python", "python3"];
    let within = |prefix: &Path| {
        names.iter().map(|name| prefix.join("bin").join(name)).find(|path| is_executable(path))
    };
    let own = env::current_exe().ok().and_then(|exe| Some(exe.parent()?.parent()?.to_owned()));
    let has_any =
        |prefix: &Path, files: &[&str]| files.iter().any(|file| prefix.join(file).exists());
    let (first, last) = match own {
        Some(own)
            if has_any(&own, &["pyvenv.cfg", "conda-meta"])
                && !has_any(&own, &["pipx_metadata.json", "uv-receipt.toml"]) =>
        {
            (within(&own), None)
        }
        own => (None, own.and_then(|own| within(&own))),
    };
    let active = variable("VIRTUAL_ENV").and_then(|prefix| within(prefix.as_ref()));
    let on_path = ["python3", "python"].into_iter().filter_map(|name| on_path(name.as_ref()));
    let candidates: Vec<PathBuf> =
        first.into_iter().chain(active).chain(on_path).chain(last).collect();
    let chosen = candidates.iter().find(|python| has_torch(python)).or(candidates.first());
    let hint = "activate your Python environment or set PYTHON_EXEC; for another language, add --no-python";
    chosen.cloned().ok_or_else(|| Error::input("cannot find a Python interpreter", hint))
}

fn has_torch(python: &Path) -> bool {
    let libraries = python.parent().and_then(|bin| fs::read_dir(bin.join("../lib")).ok());
    let versions = libraries
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_name().as_bytes().starts_with(b"python"));
    versions.into_iter().any(|version| version.path().join("site-packages/torch").is_dir())
}

fn is_plain_python(path: &Path) -> bool {
    let mut magic = [0; 4];
    let binary = File::open(path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
        && magic == *b"\x7fELF";
    binary && path.file_name().is_some_and(|name| name.as_bytes().starts_with(b"python"))
}

fn ask(python: &Path, code: &str, arguments: &[&OsStr]) -> Option<String> {
    let output = Command::new(python)
        .args(["-c", code])
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
}

fn check_script(script: &Path) -> Result<()> {
    let Err(error) = access(script, Access::READ_OK) else {
        if script.is_dir() && !script.join("__main__.py").exists() {
            let cause = format!("{} is a directory with no __main__.py", script.display());
            return Err(Error::input(cause, "name the script in it"));
        }
        return Ok(());
    };
    let hint = if on_path(script.as_os_str()).is_some() {
        format!("to run the program {}, add --no-python", script.display())
    } else {
        format!(
            "check the path from {}; for a module, add -m",
            env::current_dir().unwrap_or_default().display()
        )
    };
    Err(Error::input(
        format!("cannot read the script {}: {}", script.display(), std::io::Error::from(error)),
        hint,
    ))
}

/// Looks for the module without importing its packages, which might be slow or need a rank.
fn check_module(python: &Path, module: &OsStr) -> Result<()> {
    const CODE: &str = "import importlib.util, sys; print(importlib.util.find_spec(sys.argv[1].partition('.')[0]))";
    if ask(python, CODE, &[module]).is_some_and(|answer| answer.lines().last() == Some("None")) {
        let cause = format!("{} finds no module named {}", python.display(), module.display());
        return Err(Error::input(cause, "check the name and the working directory, or install it"));
    }
    Ok(())
}

fn check_executable(program: &OsStr) -> Result<()> {
    if on_path(program).is_some() {
        return Ok(());
    }
    let name = program.display();
    let hint = match Path::new(program) {
        path if is_executable(path) => format!("write ./{name}"),
        path if path.is_file() => {
            format!("make it executable with `chmod +x {name}`, or leave out --no-python")
        }
        _ => "check its path, and that it is on PATH".into(),
    };
    Err(Error::input(format!("cannot run the program {name}"), hint))
}
