//! Keeps the secrets of the environment and of a script's arguments out of what is stored.

use std::borrow::Cow;
use std::ffi::OsString;
use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};
use remuster_core::model::secrets::{BLANK, Secrets, replace_url_passwords};

/// Marks where a text has been shortened. `python/remuster/_rank.py` writes it too.
pub const CUT: char = '\0';
/// This much goes on each side of a cut even if no known secret is as long, for the password of a URL.
const CUT_MARGIN_MIN: usize = 128;

pub struct Redactor(Option<AhoCorasick>);

fn environment() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

impl Redactor {
    pub fn from_environment() -> Redactor {
        Redactor::also([])
    }

    /// Redacts the secrets in `variables`, as well as those in this process's environment.
    pub fn also(variables: impl IntoIterator<Item = (String, String)>) -> Redactor {
        Redactor::new(Secrets::default(), environment().chain(variables))
    }

    /// Redacts the secrets that a command's flags hold, as well as those in this process's environment.
    pub fn of_command<'a>(words: impl IntoIterator<Item = &'a OsString>) -> Redactor {
        let words: Vec<_> = words.into_iter().map(|word| word.to_string_lossy()).collect();
        Redactor::new(Secrets::of_command(&words), environment())
    }

    fn new(mut found: Secrets, variables: impl Iterator<Item = (String, String)>) -> Redactor {
        for (name, value) in variables {
            let mut own = Secrets::default();
            own.add_variable(&name, &value);
            let is_path = || value.starts_with('/') && Path::new(&value).exists();
            if !own.values().is_empty() && !is_path() {
                found.add_variable(&name, &value);
            }
        }
        let secrets = found.values();
        let build =
            || AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(secrets).ok();
        Redactor((!secrets.is_empty()).then(build).flatten())
    }

    pub fn apply<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let known = match &self.0 {
            Some(secrets) if secrets.is_match(bytes) => {
                Cow::Owned(secrets.replace_all_bytes(bytes, &vec![BLANK; secrets.patterns_len()]))
            }
            _ => Cow::Borrowed(bytes),
        };
        // All output passes here, and this search is far quicker than the one for passwords.
        let has_url = memchr::memmem::find(&known, b"://").is_some();
        has_url.then(|| replace_url_passwords(&known, BLANK)).flatten().map_or(known, Cow::Owned)
    }

    pub fn text(&self, bytes: &[u8]) -> String {
        String::from_utf8_lossy(&self.apply(bytes)).into_owned()
    }

    /// Redacts a text that may have a [`CUT`]. The part of a secret that a cut has left cannot be recognised, so
    /// all that could be one is dropped.
    pub fn shortened(&self, bytes: &[u8]) -> String {
        let longest = self.0.as_ref().map_or(0, AhoCorasick::max_pattern_len);
        let margin = longest.max(CUT_MARGIN_MIN);
        let text = self.text(bytes);
        let mut parts: Vec<&str> = text.split(CUT).collect();
        for after in 1..parts.len() {
            let (head, tail) = (parts[after - 1], parts[after]);
            parts[after - 1] = &head[..head.floor_char_boundary(head.len().saturating_sub(margin))];
            parts[after] = &tail[tail.ceil_char_boundary(margin)..];
        }
        parts.join("…")
    }
}

#[test]
fn secrets_go_and_ordinary_values_stay() {
    let cases = [
        ("HF_TOKEN", "hf_abcdefgh", "[redacted]"),
        ("wandb_apikey", "0123456789", "[redacted]"),
        ("PGPASSWORD", "swordfish", "[redacted]"),
        ("DATABASE_URL", "postgres://me:swordfish@db/x", "postgres://me:[redacted]@db/x"),
        ("TLS_KEY", "first line\nsecond line", "[redacted]\n[redacted]"),
        ("TOKENIZERS_PARALLELISM", "sometimes", "sometimes"),
        (
            "X",
            "a://b:c@d, e://f:80/@g 'h://i:j@k'",
            "a://b:[redacted]@d, e://f:80/@g 'h://i:[redacted]@k'",
        ),
        ("USE_AUTH", "true", "true"),
        ("KEY_FILE", "/proc/self/stat", "/proc/self/stat"),
    ];
    for (name, value, stored) in cases {
        let redactor =
            Redactor::new(Secrets::default(), [(name.to_owned(), value.to_owned())].into_iter());
        assert_eq!(redactor.text(value.as_bytes()), stored, "{name}");
    }
}

#[test]
fn fuzz_lines_never_keep_a_secret() {
    let redactor =
        Redactor::new(Secrets::default(), [("HF_TOKEN".into(), "hf_abcdefgh".into())].into_iter());
    let samples = ["token hf_abcdefgh, and again hf_abcdefgh", "at a://b:c@d/e and 'f://g:h@i'"];
    remuster_fuzz::bytes(10_000, &samples, |line| {
        let stored = redactor.apply(line);
        assert_eq!(memchr::memmem::find(&stored, b"hf_abcdefgh"), None);
        assert!(*stored == *line || memchr::memmem::find(&stored, b"[redacted]").is_some());
    });
}

#[test]
fn no_part_of_a_secret_outlasts_a_cut() {
    let variables = [("PGPASSWORD".into(), "QQQQ QQQQ".repeat(20))];
    let redactor = Redactor::new(Secrets::default(), variables.clone().into_iter());
    let filler = "é".repeat(200);
    let whole = format!("<{filler} {} a://b:QQQQ@c {filler}>", variables[0].1);
    for at in 401..whole.len() - 401 {
        let shown = redactor.shortened(format!("{}{CUT}{}", &whole[..at], &whole[at..]).as_bytes());
        assert!(!shown.contains('Q') && shown.starts_with('<') && shown.ends_with('>'), "{shown}");
    }
}
