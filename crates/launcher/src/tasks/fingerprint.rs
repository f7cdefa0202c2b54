//! A task's fingerprint, which covers its command line, its directory, and the values of the variables that
//! it names.
//!
//! Only digests of these are stored, salted with the job's UID. A variable's value goes through a slow hash
//! first, since it may be a short password. Changing how digests are made would run the tasks of every stored
//! job again.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::Path;

use remuster_agent::redact::Redactor;
use remuster_core::model::id::Uid;
use remuster_core::model::secrets::replace_url_passwords;
use remuster_formats::digest::{of_parts, stretched};
use remuster_store::tasks::{self, Fingerprint};

const NUMBER: &str = "REMUSTER_TASK_NUMBER";
/// Variables that say where or when a task runs, and so differ each time that a job is resumed.
const PLACEMENT: [&str; 14] = [
    "_",
    "PWD",
    "HOSTNAME",
    "TEMP",
    "TMP",
    "TMPDIR",
    "XDG_RUNTIME_DIR",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "REMUSTER_JOB_UID",
    "REMUSTER_NODE",
    "REMUSTER_SLOT",
    NUMBER,
    "REMUSTER_TASK_TRY",
];
/// Prefixes of the Slurm variables that define the work. Slurm's other variables describe an allocation.
const SLURM_WORK: [&str; 3] = ["SLURM_ARRAY_TASK_", "SLURM_JOB_NAME", "SLURM_SUBMIT_DIR"];
/// In the command of a job file's task, this precedes a digest of the file's `env` and of the lower levels.
pub const DIGEST_PREFIX: &str = "\n# ";

/// What all the tasks of one list have in common.
pub struct Setting<'a> {
    pub uid: &'a Uid,
    pub directory: &'a Path,
    /// The variables that a job file sets, on which every task depends.
    pub variables: &'a [(String, String)],
}

pub struct Fingerprinter {
    salt: Vec<u8>,
    setting: [u8; 32],
    redactor: Redactor,
    values: HashMap<String, OsString>,
    /// Whether `values` holds any functions that bash has exported.
    has_functions: bool,
    /// The digest of each variable that a task has named so far.
    digests: BTreeMap<String, [u8; 32]>,
    number: u32,
    level: u32,
    /// The variables that this level's tasks have named. `of_lower_levels` has those of the levels before.
    of_level: BTreeSet<String>,
    of_lower_levels: BTreeSet<String>,
}

impl Fingerprinter {
    pub fn new(
        setting: &Setting,
        environment: impl Iterator<Item = (OsString, OsString)>,
    ) -> Fingerprinter {
        let Setting { uid, directory, variables } = *setting;
        let is_inherited =
            |name: &str| !(is_placement(name) || variables.iter().any(|own| own.0 == name));
        let values =
            environment.filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        let own = variables.iter().flat_map(|(name, value)| [name.as_bytes(), value.as_bytes()]);
        let own = (!variables.is_empty()).then(|| stretched(uid.as_bytes(), &of_parts::<32>(own)));
        let directory = directory.canonicalize().unwrap_or(directory.into());
        let parts =
            [uid.as_bytes(), directory.as_os_str().as_encoded_bytes(), &own.unwrap_or_default()];
        let values: HashMap<_, _> = values.filter(|(name, _)| is_inherited(name)).collect();
        Fingerprinter {
            salt: uid.as_bytes().into(),
            setting: of_parts(parts),
            redactor: Redactor::also(variables.iter().cloned()),
            has_functions: values.keys().any(|name| name.starts_with("BASH_FUNC_")),
            values,
            digests: BTreeMap::new(),
            number: 0,
            level: 0,
            of_level: BTreeSet::new(),
            of_lower_levels: BTreeSet::new(),
        }
    }

    /// The variables that are set, and that `command` names or a lower level has named.
    fn named(&mut self, level: u32, command: &str) -> BTreeSet<String> {
        if level > self.level {
            self.of_lower_levels.append(&mut self.of_level);
        } else if level < self.level {
            (self.of_level, self.of_lower_levels) = Default::default();
        }
        self.level = level;
        let (mut own, mut unread) = (BTreeSet::new(), vec![command]);
        while let Some(text) = unread.pop() {
            // A value is read as code if it is an exported function's, or is evaluated.
            let is_indirect = text.contains("${!") || names(text).any(|name| name == "eval");
            for name in names(text) {
                let function = self.has_functions.then(|| format!("BASH_FUNC_{name}%%"));
                let variable = self.values.get_key_value(name).map(|found| (found, is_indirect));
                let function = function.and_then(|name| self.values.get_key_value(&name));
                for ((name, value), is_code) in variable.into_iter().chain(function.zip(Some(true)))
                {
                    if own.insert(name.clone()) && is_code {
                        unread.extend(value.to_str());
                    }
                }
            }
        }
        self.of_level.extend(own.iter().cloned());
        own.into_iter().chain(self.of_lower_levels.iter().cloned()).collect()
    }
}

impl tasks::Fingerprinter for Fingerprinter {
    fn next(&mut self, level: u32, command: &str) -> Fingerprint {
        let named = self.named(level, command);
        for name in &named {
            self.digests.entry(name.clone()).or_insert_with(|| {
                let salt = [&self.salt, name.as_bytes()].concat();
                stretched(&salt, self.values[name].as_encoded_bytes())
            });
        }
        let number = if command.contains(NUMBER) { self.number } else { 0 }.to_le_bytes();
        self.number += 1;
        // A list may hold too many passwords for the slow hash. A two-byte digest shows that one has changed,
        // and is too short to confirm a guess.
        let bare = without_passwords(command);
        let hint = bare.as_ref().map(|_| of_parts::<2>([&self.salt, command.as_bytes()]));
        let (bare, hint) = (bare.as_deref().unwrap_or(command), hint.unwrap_or_default());
        let parts = [&self.setting[..], bare.as_bytes(), &hint, &number];
        let values = named.iter().map(|name| &self.digests[name][..]);
        let line = bare.rsplit_once(DIGEST_PREFIX).map_or(bare, |(line, _)| line);
        Fingerprint {
            work: of_parts(parts.into_iter().chain(values)),
            line: of_parts([&self.salt[..], &self.redactor.apply(line.as_bytes())]),
        }
    }
}

fn is_placement(name: &str) -> bool {
    let is_slurms = name.starts_with("SLURM_") || name.starts_with("SLURMD_");
    PLACEMENT.contains(&name)
        || name.ends_with("_VISIBLE_DEVICES")
        || (is_slurms && !SLURM_WORK.iter().any(|start| name.starts_with(start)))
}

/// The words that may name a variable. A bare one counts unless it is assigned to, since `printenv
/// X`, `$((X))`, `docker run -e X` and `os.environ["X"]` all read it.
fn names(command: &str) -> impl Iterator<Item = &str> {
    let is_other = |c: char| !(c.is_ascii_alphanumeric() || c == '_');
    let words = command.split(is_other).scan(0, |at, word| {
        let start = *at;
        let end = start + word.len();
        *at = end + command[end..].chars().next().map_or(0, char::len_utf8);
        Some((&command[..start], word, &command[end..]))
    });
    let is_read = |(before, word, after): &(&str, &str, &str)| {
        let is_assigned = after.starts_with('=') && !after.starts_with("==");
        !word.is_empty() && (!is_assigned || before.ends_with(['$', '{']))
    };
    words.filter(is_read).map(|(_, word, _)| word).chain(command.contains('~').then_some("HOME"))
}

/// The command without the passwords in its URLs, or `None` if it has none.
fn without_passwords(command: &str) -> Option<String> {
    String::from_utf8(replace_url_passwords(command.as_bytes(), "")?).ok()
}

#[cfg(test)]
mod tests {
    use remuster_formats::digest::hex;
    use remuster_store::tasks::Fingerprinter as _;

    use super::*;

    #[test]
    fn a_variable_is_named_wherever_it_may_be_read() {
        let cases = [
            ("run $X", true),
            ("run \"é${X:-a}\"", true),
            ("sh -c 'echo ${X=a}'", true),
            ("X=$X run", true),
            ("echo $((X==1))", true),
            ("python -c 'os.environ[\"X\"]'", true),
            ("X=1 run", false),
            ("run $XY $X_ ${Y}é AX", false),
        ];
        for (command, is_named) in cases {
            assert_eq!(names(command).any(|name| name == "X"), is_named, "{command}");
        }
        assert!(names("ls ~/data").any(|name| name == "HOME"));
    }

    #[test]
    fn a_password_in_a_url_is_left_out() {
        assert_eq!(
            without_passwords("get a://b:c@d/e 'f://g:h@i'").unwrap(),
            "get a://b:@d/e 'f://g:@i'"
        );
        assert_eq!(without_passwords("get a://b:80/c@d e://f@g"), None);
    }

    #[test]
    fn stored_digests_stay_as_they_are() {
        let setting = Setting { uid: &"uid".into(), directory: "/".as_ref(), variables: &[] };
        let mut fingerprinter =
            Fingerprinter::new(&setting, [("X".into(), "1".into())].into_iter());
        let Fingerprint { work, line } = fingerprinter.next(0, "run $X");
        assert_eq!(
            (&*hex(&work), &*hex(&line)),
            ("3501d53ae727d6e399de5333f40679fd", "925f9e38e372215b")
        );
    }
}
