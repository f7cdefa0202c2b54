//! Recognises the secrets in an environment or a command, and blanks them.

mod flags;

use std::collections::BTreeSet;
use std::ops::Range;
use std::str::Utf8Chunk;

use crate::model::manifest::{Check, Container, Manifest, Value};

pub const BLANK: &str = "[redacted]";
/// Shorter values, such as `true`, are not searched for, since they would blank out ordinary text.
const BYTES_MIN: usize = 8;
const VARIABLE_WORDS: [&str; 8] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "KEY", "CREDENTIALS", "AUTH"];
const VARIABLE_ENDINGS: [&str; 2] = ["_PASS", "_PWD"];
/// No user name is this long, and no token that takes a user name's place in a URL is shorter.
const URL_TOKEN_BYTES_MIN: usize = 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Secrets(Vec<String>);

impl Secrets {
    pub fn of_command(command: &[impl AsRef<str>]) -> Secrets {
        let mut secrets = Secrets::default();
        secrets.add_command(command);
        secrets
    }

    pub fn add_variable(&mut self, name: &str, value: &str) {
        if is_secret_variable(name) {
            // Output is handled a line at a time.
            value.lines().for_each(|line| self.add(line));
        }
        // The value may hold flags, a URL or a connection string.
        self.add_command(&[value]);
    }

    /// Takes the values of secret flags and variables, and the passwords in URLs.
    pub fn add_command(&mut self, command: &[impl AsRef<str>]) {
        let values = flags::values(command).into_iter();
        values.flat_map(|value| value.text.lines()).for_each(|line| self.add(line));
        command.iter().for_each(|word| self.add_url_passwords(word.as_ref()));
    }

    fn add_url_passwords(&mut self, text: &str) {
        url_passwords(text.as_bytes()).for_each(|range| self.add(&text[range]));
    }

    /// Adds a secret. The longest are kept first, so that one that contains another is blanked whole.
    pub fn add(&mut self, secret: &str) {
        let is_new = !self.0.iter().any(|known| known == secret);
        if secret.len() >= BYTES_MIN && secret != BLANK && is_new {
            let position = self.0.partition_point(|known| known.len() >= secret.len());
            self.0.insert(position, secret.to_owned());
        }
    }

    /// The secrets that occur in any of `words`.
    pub fn within(&self, words: &[String]) -> Secrets {
        let is_used = |secret: &&String| words.iter().any(|word| word.contains(*secret));
        Secrets(self.0.iter().filter(is_used).cloned().collect())
    }

    /// The secrets, longest first.
    pub fn values(&self) -> &[String] {
        &self.0
    }

    pub fn blank(&self, text: &str) -> String {
        let text = self.0.iter().fold(text.to_owned(), |text, secret| text.replace(secret, BLANK));
        let blanked = replace_url_passwords(text.as_bytes(), BLANK);
        blanked.map_or(text, |bytes| String::from_utf8_lossy(&bytes).into_owned())
    }

    /// Blanks the secrets in output that need not be valid UTF-8.
    pub fn blank_bytes(&self, bytes: &[u8]) -> Vec<u8> {
        let blank = |own: Utf8Chunk| [self.blank(own.valid()).as_bytes(), own.invalid()].concat();
        bytes.utf8_chunks().map(blank).collect::<Vec<_>>().concat()
    }

    /// Blanks the known secrets in a command, and the value of each secret flag, however short it is.
    pub fn blank_words(&self, command: &[impl AsRef<str>]) -> Vec<String> {
        let mut words: Vec<String> = command.iter().map(|word| self.blank(word.as_ref())).collect();
        let place = |own: flags::Piece| (own.word, own.start, own.start + own.text.len());
        let mut places: Vec<_> = flags::values(&words).into_iter().map(place).collect();
        places.sort_unstable();
        // One value may lie within another, so overlapping ranges are merged.
        places.dedup_by(|next, kept| {
            let overlaps = next.0 == kept.0 && next.1 < kept.2;
            kept.2 = if overlaps { kept.2.max(next.2) } else { kept.2 };
            overlaps
        });
        for (word, start, end) in places.into_iter().rev() {
            words[word].replace_range(start..end, BLANK);
        }
        words
    }

    pub fn blank_script(&self, script: &str) -> String {
        self.blank_words(&[script]).concat()
    }

    /// Blanks the known secrets in a command, and those that the command itself reveals.
    pub fn blank_command(mut self, command: &[String]) -> Vec<String> {
        self.add_command(command);
        self.blank_words(command)
    }
}

fn is_secret_variable(name: &str) -> bool {
    let name = name.to_ascii_uppercase();
    name.split('_').any(|part| VARIABLE_WORDS.iter().any(|word| part.ends_with(word)))
        || VARIABLE_ENDINGS.iter().any(|ending| name.ends_with(ending))
}

/// Where each password is in the URLs of `text`. A long user name with no password counts as a token.
fn url_passwords(text: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let colons = (0..text.len()).filter(|&at| text[at] == b':' && text[at..].starts_with(b"://"));
    colons.filter_map(|colon| {
        let start = colon + "://".len();
        let is_end = |byte: &u8| byte.is_ascii_whitespace() || b"\"'".contains(byte);
        // Stopping at the next URL keeps the search linear.
        let end =
            (start..text.len()).find(|&at| is_end(&text[at]) || text[at..].starts_with(b"://"));
        let rest = &text[start..end.unwrap_or(text.len())];
        let authority = rest.split(|&byte| byte == b'/').next()?;
        let colon = authority.iter().position(|&byte| byte == b':');
        let has_port = |colon: usize| {
            let port = &authority[colon + 1..];
            let is_number = port.iter().all(u8::is_ascii_digit);
            is_number || authority.starts_with(b"[") || b"${<".contains(&port[0])
        };
        let end = match authority.iter().rposition(|&byte| byte == b'@') {
            Some(end) => end,
            // If what follows the colon is not a port, it is a password that contains a slash.
            None if colon.is_some_and(|colon| !has_port(colon)) => {
                rest.iter().position(|&byte| byte == b'@')?
            }
            None => return None,
        };
        match colon.filter(|&colon| colon < end) {
            Some(colon) => Some(start + colon + 1..start + end),
            None => (end >= URL_TOKEN_BYTES_MIN && rest[0] != b'$').then_some(start..start + end),
        }
    })
}

/// Replaces the passwords in the URLs of `text`. Returns `None` if there are none.
pub fn replace_url_passwords(text: &[u8], with: &str) -> Option<Vec<u8>> {
    let (mut kept, mut copied) = (Vec::new(), 0);
    for range in url_passwords(text) {
        kept.extend([&text[copied..range.start], with.as_bytes()].concat());
        copied = range.end;
    }
    (copied > 0).then(|| [&kept, &text[copied..]].concat())
}

impl Manifest {
    fn containers(&self) -> impl Iterator<Item = &Container> {
        let pods = self.tasks.iter().map(|task| &task.pod);
        pods.flat_map(|pod| pod.init_containers.iter().chain(&pod.containers))
    }

    /// The secrets in the job's container commands, probes and restart arguments.
    fn command_secrets(&self) -> Secrets {
        let mut secrets = Secrets::default();
        for container in self.containers() {
            // A batch's pods have its tasks as their command, in JSON.
            if self.batch.is_none() {
                secrets.add_command(&container.command);
            }
            if let Some(Check::Exec(words)) = container.readiness.as_ref().map(|own| &own.check) {
                secrets.add_command(words);
            }
        }
        if let Some(recovery) = &self.recovery {
            recovery.probes.iter().for_each(|script| secrets.add_command(&[script]));
            secrets.add_command(&recovery.policy.restart_args);
        }
        secrets
    }

    /// A variable that lists the secrets of the job's commands. Its name makes a pod's supervisor and agent
    /// blank each of its lines. It omits the secrets of `env` and of a batch's tasks: they find those by
    /// themselves, and no pod may get another's `env`.
    pub fn secret_variable(&self) -> Option<(&'static str, String)> {
        let lines = self.command_secrets().values().join("\n");
        (!lines.is_empty()).then_some(("REMUSTER_COMMAND_SECRET", lines))
    }

    /// The secrets in the `env` and the commands of all the job's containers, tasks and probes.
    pub fn secrets(&self) -> Secrets {
        let mut secrets = self.command_secrets();
        for (name, value) in self.containers().flat_map(|container| &container.env) {
            if let Value::Text(text) = value {
                secrets.add_variable(name, text);
            }
        }
        // As in `--token $(T)`, a variable of any name may be the value of a secret flag.
        for Container { command, env, .. } in self.containers() {
            let named: BTreeSet<&str> = flags::variables(command).collect();
            for (name, value) in env {
                if let (true, Value::Text(text)) = (named.contains(&**name), value) {
                    secrets.add(text);
                }
            }
        }
        let groups = self.batch.iter().flat_map(|batch| &batch.groups);
        groups.for_each(|group| secrets.add_command(&[&group.command]));
        if let Some((private, _)) = self.plugins.ssh.as_ref().and_then(|ssh| ssh.keys.as_ref()) {
            private.lines().for_each(|line| secrets.add(line));
        }
        secrets
    }

    /// Returns a copy with its secrets blanked, which can be stored and compared, but not run.
    pub fn without_secrets(&self) -> Manifest {
        let secrets = self.secrets();
        let blank = |text: &mut String| *text = secrets.blank(text);
        let mut copy = self.clone();
        let pods = copy.tasks.iter_mut().map(|task| &mut task.pod);
        for Container { command, env, readiness, .. } in
            pods.flat_map(|pod| pod.init_containers.iter_mut().chain(&mut pod.containers))
        {
            *command = secrets.blank_words(command);
            for (_, Value::Text(text) | Value::Field(text)) in env {
                blank(text);
            }
            if let Some(Check::Exec(words)) = readiness.as_mut().map(|own| &mut own.check) {
                *words = secrets.blank_words(words);
            }
        }
        let groups = copy.batch.iter_mut().flat_map(|batch| &mut batch.groups);
        groups.for_each(|group| group.command = secrets.blank_script(&group.command));
        if let Some(recovery) = &mut copy.recovery {
            recovery.probes.iter_mut().for_each(|probe| *probe = secrets.blank_script(probe));
            recovery.policy.restart_args = secrets.blank_words(&recovery.policy.restart_args);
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
        ("--password,p@ss&word 123,p@ss&word 123!", "--password,[redacted],[redacted]!"),
        ("--password,hunter2,hunter2", "--password,[redacted],hunter2"),
        (
            "--password=a;b,PASSWORD=c&d,--token,$e$f",
            "--password=[redacted],PASSWORD=[redacted],--token,[redacted]",
        ),
        ("--secret-key,/Xk3d9+Qw/z,--token,-Xk3d9", "--secret-key,[redacted],--token,[redacted]"),
        (
            "t --password 'a& b' --token \\\n c; d",
            "t --password '[redacted]' --token \\\n [redacted]; d",
        ),
        ("sh -c \"t --token='é'\"", "sh -c \"t --token='[redacted]'\""),
        ("git,https://ghp_0123456789abcdefghij@host/a", "git,https://[redacted]@host/a"),
        ("pg://bob:a/b@db/x", "pg://bob:[redacted]@db/x"),
        (
            "curl -H \"X-Api-Key: abc\" -u bob:pw",
            "curl -H \"X-Api-Key: [redacted]\" -u bob:[redacted]",
        ),
        (
            r#"-d,{"api_key": "a"},{"token":"b"}"#,
            r#"-d,{"api_key": "[redacted]"},{"token":"[redacted]"}"#,
        ),
        ("OPENAI_KEY=abc DB_PASS=d t", "OPENAI_KEY=[redacted] DB_PASS=[redacted] t"),
        ("from-the-env and from-the-env-too", "[redacted] and [redacted]"),
    ];
    let ordinary = [
        "--max-tokens,10000000,--tokenizer,bert-base-uncased,--text-key,conversation",
        "--pad-token,<|endoftext|>,--use-auth-token,--output-dir,--token=$HF_TOKEN",
        "ssh://git@host/a,http://host:80/@a,http://[::1]/@a,http://host:$PORT/@a",
        "docker run -u 1000:1000 a:b; python -u t.py text_key=conversation",
        "--secret,/run/secrets/hf,remuster,token,something-long",
        "TOKEN= t --use-token; t --token \"$A/b\" --use-token >out,--token,$(A),--use-token,-v",
    ];
    for (command, shown) in cases.into_iter().chain(ordinary.map(|text| (text, text))) {
        let mut secrets = Secrets::default();
        secrets.add_variable("A_KEY", "from-the-env");
        secrets.add_variable("B_KEY", "from-the-env-too");
        let words: Vec<String> = command.split(',').map(str::to_owned).collect();
        let blanked = secrets.blank_command(&words);
        assert_eq!(blanked.join(","), shown);
        assert_eq!(Secrets::default().blank_command(&blanked), blanked);
    }
}

#[test]
fn fuzz_any_script_can_be_blanked() {
    let samples = ["A_TOKEN='é b' t --password \"c&d\" --token=e; sh -c 'f --secret g' h://i:j@k"];
    remuster_fuzz::text(10_000, &samples, |script| {
        let shown = Secrets::default().blank_command(&[script.to_owned()]).concat();
        assert!(shown == script || shown.contains(BLANK));
    });
}

#[test]
fn a_variable_of_any_name_may_hold_a_secret() {
    let env = [
        ("T", "named-by-a-flag"),
        ("ARGS", "-v --api-key in-arguments"),
        ("DSN", "host=db password=in-a-string"),
        ("MYSQL_PWD", "by-its-ending"),
        ("PWD", "no-secret-at-all"),
    ];
    let env = env.map(|(name, text)| (name.to_owned(), Value::Text(text.into()))).into();
    let command = ["t", "--token", "$(T)", "--in", "$(PWD)"].map(String::from).into();
    let mut manifest = Manifest { tasks: vec![Default::default()], ..Manifest::default() };
    manifest.tasks[0].pod.containers.push(Container { command, env, ..Container::default() });
    let wanted = ["named-by-a-flag", "by-its-ending", "in-arguments", "in-a-string"];
    assert_eq!(manifest.secrets().values(), wanted);
}
