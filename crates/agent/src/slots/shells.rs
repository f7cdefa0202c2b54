//! Chooses the shell for a command, and says what that shell is to run.

use std::collections::HashSet;
use std::env;
use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use remuster_core::model::batch::COMMAND_BYTES_MAX;
use remuster_core::shell::{Dialect, Syntax, analyse};
use rustix::fs::{Access, access};

use crate::descriptors;

const SH: &str = "/bin/sh";
const EXTENDED_TRIAL: &str = "[[ a == a ]]";
const ESCAPES_TRIAL: &str = r#"[ "$(echo '\t')" != '\t' ]"#;

pub struct Shells {
    bash: Option<PathBuf>,
    /// The names of the environment variables that commands get.
    names: HashSet<String>,
    /// Whether `/bin/sh` understands extensions such as `[[ ]]`, as BusyBox's does.
    is_sh_extended: OnceLock<bool>,
    /// Whether the `echo` of `/bin/sh` expands `\t` to a tab, as dash's does.
    has_sh_escapes: OnceLock<bool>,
}

impl Shells {
    /// Finds the shells, for commands that get `variables` besides this process's environment.
    pub fn find(variables: &[(String, String)]) -> Shells {
        let path = env::var_os("PATH").unwrap_or_default();
        let directories = env::split_paths(&path).filter(|own| own.is_absolute());
        let mut places = directories.chain(["/bin".into()]).map(|own| own.join("bash"));
        let inherited = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        Shells {
            bash: places.find(|own| own.is_file() && access(own, Access::EXEC_OK).is_ok()),
            names: inherited.chain(variables.iter().map(|own| own.0.clone())).collect(),
            is_sh_extended: OnceLock::new(),
            has_sh_escapes: OnceLock::new(),
        }
    }

    /// Builds the command that runs `text`. An error says why no shell on this node can run it as intended.
    pub fn command(&self, text: &OsStr) -> Result<Command, String> {
        let lossy = text.to_string_lossy();
        let Syntax { dialect, evidence, ends_in_background } =
            analyse(&lossy, &|name| self.names.contains(name));
        let mut command = match (dialect, self.bash.as_deref()) {
            (Dialect::Posix, _) | (Dialect::Unknown, None) => shell(SH.as_ref()),
            (_, Some(bash)) => {
                let mut command = shell(bash);
                // Under ssh, bash would read ~/.bashrc.
                command.arg("--norc");
                // The command may have been written for sh, so `echo` should behave as it does there.
                if dialect == Dialect::Unknown && passes(&self.has_sh_escapes, ESCAPES_TRIAL) {
                    command.args(["-O", "xpg_echo"]);
                }
                command
            }
            (Dialect::Extended, None) if passes(&self.is_sh_extended, EXTENDED_TRIAL) => {
                shell(SH.as_ref())
            }
            (_, None) => {
                return Err(format!(
                    "`{evidence}` is bash's syntax, and this node has no bash; install it, or write the command for sh"
                ));
            }
        };
        // The shell restores the user's descriptor limit, since a `pre_exec` hook would force a slow `fork`.
        let limit = descriptors::inherited_limit().map(|limit| format!("ulimit -Sn {limit}; "));
        let wait = if ends_in_background { "\nwait $!" } else { "" };
        let script = [limit.unwrap_or_default().as_ref(), text, wait.as_ref()].join(OsStr::new(""));
        if script.len() <= COMMAND_BYTES_MAX {
            command.arg("-c").arg(script);
        } else {
            let restore = || {
                descriptors::restore_limit();
                Ok(())
            };
            // SAFETY: `restore_limit` is safe between fork and exec.
            unsafe { command.arg("-c").arg(text).pre_exec(restore) };
        }
        Ok(command)
    }
}

/// Whether `/bin/sh` succeeds at `trial`. The answer is cached, unless the shell could not be started.
fn passes(known: &OnceLock<bool>, trial: &str) -> bool {
    known.get().copied().unwrap_or_else(|| {
        let status = Command::new(SH).args(["-c", trial]).stderr(Stdio::null()).status();
        status.is_ok_and(|status| *known.get_or_init(|| status.success()))
    })
}

fn shell(path: &Path) -> Command {
    let mut command = Command::new(path);
    command.arg0(path.file_name().unwrap_or_default());
    command
}

#[test]
fn without_bash_a_command_runs_only_if_sh_can_read_it() {
    let cases = [
        ("a > b", false, true),
        (". ./a", false, true),
        ("a &> b", false, false),
        ("a &> b", true, true),
        ("a {b,c}", true, false),
    ];
    for (text, is_extended, runs) in cases {
        let shells = Shells { bash: None, is_sh_extended: is_extended.into(), ..Shells::find(&[]) };
        match shells.command(text.as_ref()) {
            Ok(command) => assert!(runs && command.get_program() == SH, "{text}"),
            Err(why) => assert!(!runs && why.contains("this node has no bash"), "{text}"),
        }
    }
}
