//! Takes the place of the torchrun that a pod's command starts.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::{Args, FromArgMatches};

use remuster_core::model::launch::{LaunchSpec, RankCount};
use remuster_core::wording::shell_word;
use remuster_launcher::{Error, Result, program, say};

use super::Flags;

const MODULE: &str = "torch.distributed.run";

/// The spec of a launcher in a pod. `given` are the flags on the pod's own command line.
pub fn spec(pod: &Flags, given: &[String]) -> Result<LaunchSpec> {
    let name = Path::new(&pod.command[0]).file_name().unwrap_or_default().to_string_lossy();
    let counted = given.iter().any(|flag| flag == "nproc_per_node");
    // PET_NPROC_PER_NODE is meant for a torchrun, which the command may start by itself.
    let mut as_it_is = pod.to_spec()?;
    if !counted && !pod.tasks {
        as_it_is.ranks.count = Some(RankCount::Exactly(1));
    }
    let (python, words) = match &pod.command[1..] {
        _ if pod.tasks => return Ok(as_it_is),
        words if name == "torchrun" => (interpreter_of(&pod.command[0]), words),
        [flag, module, words @ ..]
            if name.starts_with("python") && flag == "-m" && module == MODULE =>
        {
            (program::on_path(&pod.command[0]), words)
        }
        [flag, script]
            if matches!(&*name, "sh" | "bash") && flag.to_string_lossy().ends_with('c') =>
        {
            return through_shell(
                &pod.command[0],
                flag,
                &script.to_string_lossy(),
                pod.command.len(),
            )
            .map(|()| as_it_is);
        }
        _ => return Ok(as_it_is),
    };
    let refuse = |error: clap::Error| {
        let text = error.to_string();
        let cause = text.lines().next().unwrap_or_default().trim_start_matches("error: ");
        Error::input(format!("in torchrun's flags, {cause}"), "see `remuster run --help`")
    };
    let parser = Flags::augment_args(clap::Command::new("torchrun").no_binary_name(true));
    let own = parser
        .try_get_matches_from(words)
        .and_then(|all| Flags::from_arg_matches(&all))
        .map_err(refuse)?;
    say(
        "remuster: in torchrun's place; the job says which nodes meet, how often they restart and where output goes",
    );
    let flags = Flags {
        nproc_per_node: if counted { pod.nproc_per_node.clone() } else { own.nproc_per_node },
        local_addr: None,
        node_name: pod.node_name.clone(),
        node_rank: pod.node_rank,
        role: pod.role.clone(),
        shutdown_timeout: pod.shutdown_timeout,
        no_warm: pod.no_warm,
        probe: pod.probe.clone(),
        log_limit: pod.log_limit,
        ..own
    };
    let mut spec = LaunchSpec { pod: as_it_is.pod, ..flags.to_spec()? };
    spec.ranks.interpreter = python.map(Into::into);
    Ok(spec)
}

/// The Python that this torchrun would have used, if its `#!` line names one.
fn interpreter_of(torchrun: &OsString) -> Option<PathBuf> {
    let first = BufReader::new(std::fs::File::open(program::on_path(torchrun)?).ok()?)
        .lines()
        .next()?
        .ok()?;
    let path = PathBuf::from(first.strip_prefix("#!")?.trim());
    (path.file_name()?.to_str()?.starts_with("python") && path.is_file()).then_some(path)
}

/// Has the shell run what comes before torchrun, and then this process again with torchrun's
/// arguments expanded. It returns only if the script does not end in a torchrun.
fn through_shell(shell: &OsString, flag: &OsString, script: &str, words: usize) -> Result<()> {
    let Some((before, last)) = split(script) else { return Ok(()) };
    let mut own: Vec<OsString> = std::env::args_os().collect();
    own.truncate(own.len() - words);
    own[0] = std::env::current_exe()?.into();
    let own: Vec<String> =
        own.iter().map(|word| shell_word(&word.to_string_lossy()).to_string()).collect();
    // A failure before torchrun is the job's own fault, which exit code 2 signals.
    let script = format!("trap 'exit 2' EXIT\n{before}exec {} {last}", own.join(" "));
    Err(Command::new(shell).arg(flag).arg(script).exec().into())
}

/// Splits a script before its torchrun, if that is its last command. Anything after it would be cut short,
/// since a job ends with its ranks.
fn split(script: &str) -> Option<(&str, &str)> {
    let (before, last) = script.split_at(script.find("torchrun ")?);
    let before = before.trim_end_matches(' ');
    let before = before.strip_suffix("exec").map_or(before, |before| before.trim_end_matches(' '));
    let joined = before.replace("\\\n", " ");
    let joined = joined.trim_end_matches([' ', '\t']);
    let begins_command =
        joined.is_empty() || joined.ends_with([';', '\n']) || joined.ends_with("&&");
    let is_last =
        !last.trim_end().replace("\\\n", " ").replace(">&", ">").contains([';', '&', '|', '\n']);
    (begins_command && is_last).then_some((before, last))
}

#[test]
fn only_a_torchrun_that_ends_a_script_is_taken_over() {
    let cases = [
        ("torchrun t.py", Some("")),
        ("cd /app && exec torchrun \\\n --nproc-per-node $N t.py 2>&1\n", Some("cd /app &&")),
        ("pip install x\n  torchrun t.py", Some("pip install x\n")),
        ("torchrun a.py && torchrun b.py", None),
        ("torchrun t.py | tee log", None),
        ("cd /app && \\\n torchrun t.py", Some("cd /app && \\\n")),
        ("conda run -n x \\\n torchrun t.py", None),
        ("echo torchrun t.py", None),
        ("python t.py", None),
    ];
    for (script, before) in cases {
        assert_eq!(split(script).map(|(before, _)| before), before, "{script}");
    }
}
