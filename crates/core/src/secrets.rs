//! Recognises the secrets in an environment or a command, and blanks them.

use std::ops::Range;

use crate::manifest::{Check, Container, Manifest, Value};

pub const BLANK: &str = "[redacted]";
/// Shorter values, such as `true`, would blank out ordinary text.
const BYTES_MIN: usize = 8;
const VARIABLE_WORDS: [&str; 8] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "KEY", "CREDENTIALS", "AUTH"];
/// How the names of flags end. A bare `KEY` is missing, since `--text-key` names a column.
const FLAG_ENDINGS: [&str; 11] = [
    "TOKEN",
    "SECRET",
    "PASSWORD",
    "PASSWD",
    "PASSPHRASE",
    "APIKEY",
    "API_KEY",
    "ACCESS_KEY",
    "SECRET_KEY",
    "PRIVATE_KEY",
    "WANDB_KEY",
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn add_variable(&mut self, name: &str, value: &str) {
        let name = name.to_ascii_uppercase();
        if name.split('_').any(|part| VARIABLE_WORDS.iter().any(|word| part.ends_with(word))) {
            // Output is handled a line at a time.
            value.lines().for_each(|line| self.add(line));
        }
        self.add_url_passwords(value);
    }

    /// Takes the values of `--token VALUE`, `--token=VALUE` and `TOKEN=VALUE`, also within a word
    /// that is a shell's script, and the passwords in URLs.
    pub fn add_command(&mut self, command: &[impl AsRef<str>]) {
        let is_break = |c: char| c.is_whitespace() || "\"';&|".contains(c);
        let words = command.iter().flat_map(|word| word.as_ref().split(is_break));
        let mut awaits_value = false;
        for word in words.filter(|word| !word.is_empty()) {
            let (name, value) = word.split_once('=').unwrap_or((word, ""));
            // These are a variable, a path, and a tokenizer's special token.
            let is_literal = |value: &str| !value.starts_with(['$', '/', '<', '[']);
            if awaits_value && is_literal(word) && !word.starts_with('-') {
                self.add(word);
            }
            let flag = name.to_ascii_uppercase().replace('-', "_");
            let is_secret = FLAG_ENDINGS.iter().any(|ending| flag.ends_with(ending));
            if is_secret && is_literal(value) {
                self.add(value);
            }
            awaits_value =
                value.is_empty() && ((is_secret && word.contains(['-', '='])) || name == "Bearer");
        }
        command.iter().for_each(|word| self.add_url_passwords(word.as_ref()));
    }

    fn add_url_passwords(&mut self, text: &str) {
        url_passwords(text.as_bytes()).for_each(|range| self.add(&text[range]));
    }

    /// The longest stay first, so that one within another leaves no part of that.
    pub fn add(&mut self, secret: &str) {
        let is_new = !self.0.iter().any(|known| known == secret);
        if secret.len() >= BYTES_MIN && secret != BLANK && is_new {
            let position = self.0.partition_point(|known| known.len() >= secret.len());
            self.0.insert(position, secret.to_owned());
        }
    }

    /// Those that are part of any of these words.
    pub fn within(&self, words: &[String]) -> Secrets {
        let is_used = |secret: &&String| words.iter().any(|word| word.contains(*secret));
        Secrets(self.0.iter().filter(is_used).cloned().collect())
    }

    /// The longest first.
    pub fn values(&self) -> &[String] {
        &self.0
    }

    pub fn blank(&self, text: &str) -> String {
        let text = self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, BLANK));
        let blanked = without_url_passwords(text.as_bytes());
        blanked.map_or(text, |bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Also blanks the secrets that the command itself gives away.
    pub fn blank_command(mut self, command: &[String]) -> Vec<String> {
        self.add_command(command);
        command.iter().map(|word| self.blank(word)).collect()
    }
}

/// Where each password is in the URLs of `text`.
fn url_passwords(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let colons = (0..text.len()).filter(|&at| text[at] == b':' && text[at..].starts_with(b"://"));
    colons.filter_map(|colon| {
        let start = colon + "://".len();
        let is_end = |byte: &u8| byte.is_ascii_whitespace() || b"/\"'".contains(byte);
        let authority = text[start..].split(is_end).next()?;
        let end = authority.iter().rposition(|&byte| byte == b'@')?;
        let colon = authority[..end].iter().position(|&byte| byte == b':')?;
        Some(start + colon + 1..start + end)
    })
}

/// `None` if it has none.
pub fn without_url_passwords(text: &[u8]) -> Option<Vec<u8>> {
    let (mut kept, mut copied) = (Vec::new(), 0);
    for range in url_passwords(text) {
        kept.extend([&text[copied..range.start], BLANK.as_bytes()].concat());
        copied = range.end;
    }
    (copied > 0).then(|| [&kept, &text[copied..]].concat())
}

impl Manifest {
    /// Those in the `env` and the commands of all its containers, tasks and probes.
    pub fn secrets(&self) -> Secrets {
        let mut secrets = Secrets::default();
        let pods = self.tasks.iter().map(|task| &task.pod);
        for container in pods.flat_map(|pod| pod.init_containers.iter().chain(&pod.containers)) {
            for (name, value) in &container.env {
                if let Value::Text(text) = value {
                    secrets.add_variable(name, text);
                }
            }
            // A batch's pods have its tasks as their command, in JSON.
            if self.batch.is_none() {
                secrets.add_command(&container.command);
            }
            if let Some(Check::Exec(words)) = container.readiness.as_ref().map(|own| &own.check) {
                secrets.add_command(words);
            }
        }
        let tasks = self.batch.iter().flat_map(|batch| &batch.groups).map(|group| &group.command);
        let probes = self.recovery.iter().flat_map(|recovery| &recovery.probes);
        tasks.chain(probes).for_each(|script| secrets.add_command(&[script]));
        self.recovery.iter().for_each(|own| secrets.add_command(&own.policy.restart_args));
        if let Some((private, _)) = self.plugins.ssh.as_ref().and_then(|ssh| ssh.keys.as_ref()) {
            private.lines().for_each(|line| secrets.add(line));
        }
        secrets
    }

    /// A copy that can be kept and compared, but not run.
    pub fn without_secrets(&self) -> Manifest {
        let secrets = self.secrets();
        let blank = |text: &mut String| *text = secrets.blank(text);
        let mut copy = self.clone();
        let pods = copy.tasks.iter_mut().map(|task| &mut task.pod);
        for Container { command, env, readiness, .. } in
            pods.flat_map(|pod| pod.init_containers.iter_mut().chain(&mut pod.containers))
        {
            command.iter_mut().for_each(blank);
            for (_, Value::Text(text) | Value::Field(text)) in env {
                blank(text);
            }
            if let Some(Check::Exec(words)) = readiness.as_mut().map(|own| &mut own.check) {
                words.iter_mut().for_each(blank);
            }
        }
        let groups = copy.batch.iter_mut().flat_map(|batch| &mut batch.groups);
        groups.for_each(|group| blank(&mut group.command));
        if let Some(recovery) = &mut copy.recovery {
            recovery.probes.iter_mut().chain(&mut recovery.policy.restart_args).for_each(blank);
        }
        let keys = copy.plugins.ssh.iter_mut().flat_map(|ssh| &mut ssh.keys);
        keys.for_each(|(private, _)| blank(private));
        copy
    }
}

#[test]
fn a_command_loses_its_secrets_and_nothing_else() {
    let cases = [
        ("serve,--api-key,sk-12345678,-v", "serve,--api-key,[redacted],-v"),
        ("t.py,--hf_token=hf_12345678", "t.py,--hf_token=[redacted]"),
        (
            "-c,HF_TOKEN='hf_12345678' t; echo hf_12345678",
            "-c,HF_TOKEN='[redacted]' t; echo [redacted]",
        ),
        ("curl,-H,Authorization: Bearer abcdefgh", "curl,-H,Authorization: Bearer [redacted]"),
        (
            "pg://bob:pw@db/é,é://é:éééé@é,éééé",
            "pg://bob:[redacted]@db/é,é://é:[redacted]@é,[redacted]",
        ),
        ("from-the-env and from-the-env-too", "[redacted] and [redacted]"),
    ];
    let ordinary = [
        "--max-tokens,10000000,--tokenizer,bert-base-uncased,--text-key,conversation",
        "--pad-token,<|endoftext|>,--use-auth-token,--output-dir,--token=$HF_TOKEN",
        "--secret,/run/secrets/hf,remuster,token,something-long",
    ];
    for (command, shown) in cases.into_iter().chain(ordinary.map(|text| (text, text))) {
        let mut secrets = Secrets::default();
        secrets.add_variable("A_KEY", "from-the-env");
        secrets.add_variable("B_KEY", "from-the-env-too");
        let words: Vec<String> = command.split(',').map(str::to_owned).collect();
        assert_eq!(secrets.blank_command(&words).join(","), shown);
    }
}
