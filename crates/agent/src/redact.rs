//! Keeps the environment's secrets out of what is stored.

use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

use aho_corasick::{AhoCorasick, MatchKind};

const SECRET_WORDS: [&str; 8] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "KEY", "CREDENTIALS", "AUTH"];
/// Shorter values, such as `true`, would blank out ordinary text.
const SECRET_BYTES_MIN: usize = 8;

pub struct Redactor(Option<AhoCorasick>);

impl Redactor {
    pub fn from_environment() -> Redactor {
        Redactor::also([])
    }

    /// For these variables, and for those of this process.
    pub fn also(variables: impl IntoIterator<Item = (String, String)>) -> Redactor {
        let own = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Redactor::new(own.chain(variables))
    }

    fn new(variables: impl Iterator<Item = (String, String)>) -> Redactor {
        let mut secrets: Vec<String> = Vec::new();
        for (name, value) in variables {
            let name = name.to_ascii_uppercase();
            let secret =
                name.split('_').any(|part| SECRET_WORDS.iter().any(|word| part.ends_with(word)));
            if secret && !(value.starts_with('/') && Path::new(&value).exists()) {
                // Output is handled a line at a time.
                secrets.extend(value.lines().map(str::to_owned));
            }
            let after_scheme = value.split_once("://").map_or("", |(_, rest)| rest);
            secrets.extend(
                password(after_scheme.as_bytes()).map(|range| after_scheme[range].to_owned()),
            );
        }
        secrets.retain(|secret| secret.len() >= SECRET_BYTES_MIN);
        let build =
            || AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&secrets).ok();
        Redactor((!secrets.is_empty()).then(build).flatten())
    }

    pub fn apply<'a>(&self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let known = match &self.0 {
            Some(secrets) if secrets.is_match(bytes) => Cow::Owned(
                secrets.replace_all_bytes(bytes, &vec!["[redacted]"; secrets.patterns_len()]),
            ),
            _ => Cow::Borrowed(bytes),
        };
        without_url_passwords(&known).map_or(known, Cow::Owned)
    }

    pub fn text(&self, bytes: &[u8]) -> String {
        String::from_utf8_lossy(&self.apply(bytes)).into_owned()
    }
}

/// Where the password is in `user:password@host`, with which `text` begins.
fn password(text: &[u8]) -> Option<Range<usize>> {
    let authority =
        text.split(|byte| byte.is_ascii_whitespace() || b"/\"'".contains(byte)).next()?;
    let end = memchr::memrchr(b'@', authority)?;
    Some(memchr::memchr(b':', &authority[..end])? + 1..end)
}

fn without_url_passwords(bytes: &[u8]) -> Option<Vec<u8>> {
    let (mut kept, mut copied) = (Vec::new(), 0);
    for start in memchr::memmem::find_iter(bytes, "://").map(|scheme_end| scheme_end + 3) {
        if let Some(range) = password(&bytes[start..]) {
            kept.extend([&bytes[copied..start + range.start], b"[redacted]"].concat());
            copied = start + range.end;
        }
    }
    (copied > 0).then(|| [&kept, &bytes[copied..]].concat())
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
        let redactor = Redactor::new([(name.to_owned(), value.to_owned())].into_iter());
        assert_eq!(redactor.text(value.as_bytes()), stored, "{name}");
    }
}

#[test]
fn fuzz_lines_never_keep_a_secret() {
    let redactor = Redactor::new([("HF_TOKEN".into(), "hf_abcdefgh".into())].into_iter());
    let samples = ["token hf_abcdefgh, and again hf_abcdefgh", "at a://b:c@d/e and 'f://g:h@i'"];
    remuster_fuzz::bytes(10_000, &samples, |line| {
        let stored = redactor.apply(line);
        assert_eq!(memchr::memmem::find(&stored, b"hf_abcdefgh"), None);
        assert!(*stored == *line || memchr::memmem::find(&stored, b"[redacted]").is_some());
    });
}
